# @package _global_
# Plants nothing.

plant: null
