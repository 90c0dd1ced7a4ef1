# The paper's plain stratified cross-validation: copies of a trace may fall on both sides.
name: paper
