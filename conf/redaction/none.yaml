# @package _global_
# Paints nothing.

redaction: null
