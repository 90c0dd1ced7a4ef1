# The paper's data: the stide program, normal and under denial of service.
name: unm_stide
source: Stephanie Forrest's group, University of New Mexico, https://www.cs.unm.edu/~immsec/systemcalls.htm
terms: Published for research; see the source for its terms, and credit it. The download is a public copy.
normal: normal/*
intrusion: intrusion/*
downloads:
  intrusion/stide-intrusion.gz:
    url: https://raw.githubusercontent.com/yuanzhen1994/anomalyDetection-sunxinmiao/1d12e5582d18de478cf1c77661966dd39e9c2295/stide-intrusion.gz
    sha256: d31660563a7edede70246d9e0bc4d3a3c8bfce2ed3b356e486d898ae8752e10e
  normal/stidetraces.tar.gz:
    url: https://raw.githubusercontent.com/yuanzhen1994/anomalyDetection-sunxinmiao/1d12e5582d18de478cf1c77661966dd39e9c2295/stidetraces.tar.gz
    sha256: 65b673452b3b74b010e6d4cdf4b0b8508e4ee5d9930ec2175de88eb2e748211a
