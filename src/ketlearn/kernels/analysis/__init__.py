"""Ways to judge a kernel or a feature map before training."""
