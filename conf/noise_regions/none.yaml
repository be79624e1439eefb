# @package _global_
# Every token gets noise.

noise_regions: null
