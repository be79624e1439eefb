# @package _global_
plant: null
