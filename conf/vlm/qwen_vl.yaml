_target_: bodhi_exp.vlm.qwen_vl.QwenVl
name: Qwen/Qwen2.5-VL-3B-Instruct  # or a Qwen3-VL, such as Qwen/Qwen3-VL-2B-Instruct
instruction: "\nAnswer the question using a single word or phrase."
dtype: bfloat16  # or float16, or float32
max_new_tokens: 16
max_question_tokens: 512
batch_size: 8  # lower it if memory runs out
max_tokens: null  # shrink an image that would give more visual tokens; null is the model's own limit
