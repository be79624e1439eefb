# @package _global_
noise_regions: null
