_target_: bodhi_exp.data.vqa.sample.VqaSample
split: all
limit: null  # the most images to use
