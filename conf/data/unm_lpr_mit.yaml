# Live lpr at MIT.
name: unm_lpr_mit
source: Stephanie Forrest's group, University of New Mexico, https://www.cs.unm.edu/~immsec/systemcalls.htm
terms: Published for research; see the source for its terms, and credit it. The download is a public copy.
normal: normal/*
intrusion: intrusion/*
downloads:
  intrusion/exploit-ai.int.gz:
    url: https://raw.githubusercontent.com/anandsagarthumati9848/HIDS/35093f79d94eeae496fb4034ee54b0ac32c01109/Datasets/MIT/live%20lpr/intrusion/exploit-ai.int.gz
    sha256: 4b198415c34d026dfa91ae8725e9d49e38adbc3ebd7f6025f00dc7a3f6686da5
  normal/lpr-live-mit-new.tar.gz:
    url: https://raw.githubusercontent.com/anandsagarthumati9848/HIDS/35093f79d94eeae496fb4034ee54b0ac32c01109/Datasets/MIT/live%20lpr/normal/lpr-live-mit-new.tar.gz
    sha256: a9b12e64c11f9a56929c9099616d84213fd4b6f4039b55ce95e248189b081d79
