# Synthetic sendmail at UNM, without the daemon's traces.
name: unm_sendmail
source: Stephanie Forrest's group, University of New Mexico, https://www.cs.unm.edu/~immsec/systemcalls.htm
terms: Published for research; see the source for its terms, and credit it. The download is a public copy.
normal: normal/*
intrusion: intrusion/*
downloads:
  intrusion/fwd-loops-1.int:
    url: https://raw.githubusercontent.com/anandsagarthumati9848/HIDS/35093f79d94eeae496fb4034ee54b0ac32c01109/Datasets/UNM/1.Synthetic%20Sendmail/Intrusion-trace-data/fwd-loops-1.int
    sha256: 54b3eb521a464d052298181e5e9e82f02a50ac888e8fbfeac3ac2172d2dc4d76
  intrusion/fwd-loops-2.int:
    url: https://raw.githubusercontent.com/anandsagarthumati9848/HIDS/35093f79d94eeae496fb4034ee54b0ac32c01109/Datasets/UNM/1.Synthetic%20Sendmail/Intrusion-trace-data/fwd-loops-2.int
    sha256: a67e7f4368e47d382eea09b68873f7a6f862f25ce4c2dee9059ecf8fbe3b8512
  intrusion/fwd-loops-3.int:
    url: https://raw.githubusercontent.com/anandsagarthumati9848/HIDS/35093f79d94eeae496fb4034ee54b0ac32c01109/Datasets/UNM/1.Synthetic%20Sendmail/Intrusion-trace-data/fwd-loops-3.int
    sha256: 70cffebcc0b6a33f834969a1b0282a77b5986dd2e8c64b94ea0b06cbe3571ef2
  intrusion/fwd-loops-4.int:
    url: https://raw.githubusercontent.com/anandsagarthumati9848/HIDS/35093f79d94eeae496fb4034ee54b0ac32c01109/Datasets/UNM/1.Synthetic%20Sendmail/Intrusion-trace-data/fwd-loops-4.int
    sha256: 2e37a3db6898915b3b3e204e640b25edbb13b15d8159527b093e74067e4a6ea1
  intrusion/fwd-loops-5.int:
    url: https://raw.githubusercontent.com/anandsagarthumati9848/HIDS/35093f79d94eeae496fb4034ee54b0ac32c01109/Datasets/UNM/1.Synthetic%20Sendmail/Intrusion-trace-data/fwd-loops-5.int
    sha256: eca97bd1e7b26d488441750877c956c2fbbe9a9e6edfb44dca7df3d0f1fa0a62
  intrusion/sm-10763.int:
    url: https://raw.githubusercontent.com/anandsagarthumati9848/HIDS/35093f79d94eeae496fb4034ee54b0ac32c01109/Datasets/UNM/1.Synthetic%20Sendmail/Intrusion-trace-data/sm-10763.int
    sha256: 01819108024c6847500072100bea62d6fe061f48103d411c20432fdef527dfef
  intrusion/sm-10801.int:
    url: https://raw.githubusercontent.com/anandsagarthumati9848/HIDS/35093f79d94eeae496fb4034ee54b0ac32c01109/Datasets/UNM/1.Synthetic%20Sendmail/Intrusion-trace-data/sm-10801.int
    sha256: 77467e202474b436ae0ea51cc2538abebc0f747a38eaf0f55874f02015605dd1
  intrusion/sm-10814.int:
    url: https://raw.githubusercontent.com/anandsagarthumati9848/HIDS/35093f79d94eeae496fb4034ee54b0ac32c01109/Datasets/UNM/1.Synthetic%20Sendmail/Intrusion-trace-data/sm-10814.int
    sha256: 65d2838dcefd5c7f6dd810afdf25248126b59f8bd93f11273c52c2ed1aee4b0a
  intrusion/sm-280.int:
    url: https://raw.githubusercontent.com/anandsagarthumati9848/HIDS/35093f79d94eeae496fb4034ee54b0ac32c01109/Datasets/UNM/1.Synthetic%20Sendmail/Intrusion-trace-data/sm-280.int
    sha256: 15c3bc457b630ba9cba395b72465c48efe125e096b17b065e4d7b9d4d19d7feb
  intrusion/sm-314.int:
    url: https://raw.githubusercontent.com/anandsagarthumati9848/HIDS/35093f79d94eeae496fb4034ee54b0ac32c01109/Datasets/UNM/1.Synthetic%20Sendmail/Intrusion-trace-data/sm-314.int
    sha256: 66cf279c324c43fbc7dbab91b6248ce2b562b12e538ec358bc9468466143fdfd
  normal/bounce-1.int:
    url: https://raw.githubusercontent.com/anandsagarthumati9848/HIDS/35093f79d94eeae496fb4034ee54b0ac32c01109/Datasets/UNM/1.Synthetic%20Sendmail/normal-data/bounce-1.int
    sha256: 3a08c8ba3e633a18a4c6151dc7dfb23f8fbabcd674188e3384f819aa907fa288
  normal/bounce-2.int:
    url: https://raw.githubusercontent.com/anandsagarthumati9848/HIDS/35093f79d94eeae496fb4034ee54b0ac32c01109/Datasets/UNM/1.Synthetic%20Sendmail/normal-data/bounce-2.int
    sha256: 89f48d1b190e23f4ba97a0f3da091283da812377e494714fe3d2f1af595b4b27
  normal/bounce.int:
    url: https://raw.githubusercontent.com/anandsagarthumati9848/HIDS/35093f79d94eeae496fb4034ee54b0ac32c01109/Datasets/UNM/1.Synthetic%20Sendmail/normal-data/bounce.int
    sha256: 76e97568567e29b6450209e26d2cdde844b7af0faee50ae0f21383fe9f46feea
  normal/plus.int:
    url: https://raw.githubusercontent.com/anandsagarthumati9848/HIDS/35093f79d94eeae496fb4034ee54b0ac32c01109/Datasets/UNM/1.Synthetic%20Sendmail/normal-data/plus.int
    sha256: 130ba6a585d6088be20da22b74c0036a9364dedce23a7933c73999123ac8d01a
  normal/queue.int:
    url: https://raw.githubusercontent.com/anandsagarthumati9848/HIDS/35093f79d94eeae496fb4034ee54b0ac32c01109/Datasets/UNM/1.Synthetic%20Sendmail/normal-data/queue.int
    sha256: 9e2773f4dd0c4c039141383b134b0768f13c6efcc54b487bf6b5fe357bb4146e
  normal/sendmail.log.int:
    url: https://raw.githubusercontent.com/anandsagarthumati9848/HIDS/35093f79d94eeae496fb4034ee54b0ac32c01109/Datasets/UNM/1.Synthetic%20Sendmail/normal-data/sendmail.log.int
    sha256: 6a9dc3965fcab0cef7b447f13d786a83467ea77dd4de7d93bc8e9176017770df
