# Holds out data.test_normal, data.test_intrusion and data.test_labelled.
name: given
