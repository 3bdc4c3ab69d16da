"""Convolution algorithms for the CPU. Only `icnjax.ops.conv` imports this package.

Shapes use N for the batch size, H and W for the input size, OH and OW for the output size, KH and
KW for the kernel size, C for the input channels and F for the output channels.
"""
