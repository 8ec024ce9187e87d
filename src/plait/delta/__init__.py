"""The gated delta rule (GDN and KDA), with the convolution before it and the norm after it."""
