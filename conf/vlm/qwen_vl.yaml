# Qwen2.5-VL or Qwen3-VL, whose number of tokens varies with the image.

_target_: bodhi_exp.vlm.qwen_vl.QwenVl
name: Qwen/Qwen2.5-VL-3B-Instruct
instruction: "\nAnswer the question using a single word or phrase."
dtype: bfloat16
max_new_tokens: 16
max_question_tokens: 512
batch_size: 8
# Shrink an image that would give more visual tokens. `null` is the model's own limit.
max_tokens: null
