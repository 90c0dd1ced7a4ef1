# Live lpr at UNM, with part of its normal data.
name: unm_lpr
source: Stephanie Forrest's group, University of New Mexico, https://www.cs.unm.edu/~immsec/systemcalls.htm
terms: Published for research; see the source for its terms, and credit it. The download is a public copy.
normal: normal/*
intrusion: intrusion/*
downloads:
  intrusion/exploit-unm.int.gz:
    url: https://raw.githubusercontent.com/anandsagarthumati9848/HIDS/35093f79d94eeae496fb4034ee54b0ac32c01109/Datasets/UNM/4.%20Live%20lpr/Intrusion/exploit-unm.int.gz
    sha256: aabb412d708a7f1a8a2625196f9c00858a241fa8dfb638d5b3e389dbaf6f845e
  normal/lpr-normal-10.txt:
    url: https://raw.githubusercontent.com/anandsagarthumati9848/HIDS/35093f79d94eeae496fb4034ee54b0ac32c01109/Datasets/UNM/4.%20Live%20lpr/Normal/real/lpr-normal-10.txt
    sha256: f991cb18556575c1079b2aa60106c088cc9630822c1253c5c64b5d7ad844d3df
  normal/lpr-normal-11.txt:
    url: https://raw.githubusercontent.com/anandsagarthumati9848/HIDS/35093f79d94eeae496fb4034ee54b0ac32c01109/Datasets/UNM/4.%20Live%20lpr/Normal/real/lpr-normal-11.txt
    sha256: d7f3dd2de2adacfdd7bd08f3c027caba7f99b5a9791e5ee3af2621d366c62b1e
