"""The ops in float64, token by token. They share no code with the backends that they check."""

from plait.reference.conv_norm import causal_conv as causal_conv
from plait.reference.conv_norm import gated_norm as gated_norm
from plait.reference.decode import delta_commit as delta_commit
from plait.reference.decode import delta_decode as delta_decode
from plait.reference.decode import delta_verify as delta_verify
from plait.reference.delta import delta_prefill as delta_prefill
from plait.reference.replay import replay_advance as replay_advance
from plait.reference.replay import replay_flush as replay_flush
from plait.reference.replay import replay_reset as replay_reset
from plait.reference.residual import attn_residual as attn_residual
from plait.reference.softmax import append_kv as append_kv
from plait.reference.softmax import attention as attention
from plait.reference.softmax import merge_attention as merge_attention
from plait.reference.softmax import paged_attention as paged_attention
