# Its own split (split=given) trains on normal traces alone; the other splits pool all three folders.
name: adfa_ld
source: Gideon Creech and Jiankun Hu, UNSW Canberra, https://research.unsw.edu.au/projects/adfa-ids-datasets
terms: Reported as free for academic research, with commercial use forbidden. The download is a public copy.
normal: ADFA-LD.zip
test_normal: ADFA-LD.zip
test_intrusion: ADFA-LD.zip
pool_test: true
members:
  normal: ADFA-LD/Training_Data_Master/
  test_normal: ADFA-LD/Validation_Data_Master/
  test_intrusion: ADFA-LD/Attack_Data_Master/
group_pattern: Attack_Data_Master/[^/]+/
downloads:
  ADFA-LD.zip:
    url: https://raw.githubusercontent.com/verazuo/a-labelled-version-of-the-ADFA-LD-dataset/68bedf561f7b7abe9954a3ddc22dbf24c0d42372/ADFA-LD.zip
    sha256: 58d625470749344843a7f730b0875ce9b8769f6fa48f18dc4a92bd07c342ead5
