"""What pair.tar.xz was built from, for sm_100a. Never build it again: it allocates before any barrier."""

import attnc

pair = attnc.Attention(q_heads=1, kv_heads=1, head_dim=256, batch_invariant=True)
