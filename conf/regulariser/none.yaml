# @package _global_
# No such term.

regulariser: null
