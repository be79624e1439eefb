# LLaVA-1.5.

_target_: bodhi_exp.vlm.llava.Llava
name: llava-hf/llava-1.5-7b-hf
instruction: "\nAnswer the question using a single word or phrase."
dtype: float16
max_new_tokens: 16
max_question_tokens: 512
batch_size: 8
# The text before the conversation, by default that of `vicuna_v1`. `''` is none.
system_prompt: >-
  A chat between a curious user and an artificial intelligence assistant.
  The assistant gives helpful, detailed, and polite answers to the user's questions.
# `pad` an image to a square with CLIP's mean colour, or `stretch` it.
aspect: pad
