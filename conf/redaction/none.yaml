# @package _global_
redaction: null
