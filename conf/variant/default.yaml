# @package _global_
label: default
