"""The attn, tile and pipe dialects, and the layout algebra."""
