# @package _global_
regulariser: null
