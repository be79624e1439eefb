_target_: bodhi_exp.client.codecs.Pca
components: null  # null is a quarter of the tokens' width
bits: null  # 8, 4, 3, 2 or 1 also rounds the components
trainable: false  # let task=finetune move the axes and the server's decoder
tokens_per_channel: 16  # random views of the public images are added until there are so many tokens; 0 adds none
