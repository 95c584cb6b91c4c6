// RUN: not attnc-opt %s --split-input-file 2>&1 | FileCheck %s
// What the attn ops' verifiers reject.

!rows = tensor<?x64xf16>

// CHECK:       error: attn.operand: axis must be "query" or "key"
func.func @axis() {
  %x = "attn.operand"() {array = "q", axis = "head", depth = 64} : () -> !rows
  return
}

// -----

!rows = tensor<?x64xf16>

// CHECK:       error: attn.operand: reads up to column 96 of 64
func.func @past_the_depth() {
  %x = "attn.operand"() {array = "q", axis = "query", depth = 64, start = 32} : () -> !rows
  return
}

// -----

// CHECK:       error: attn.index: `of` must be one of batch, kv_head,
func.func @unknown_index() {
  %x = "attn.index"() {of = "layer"} : () -> i32
  return
}

// -----

!per_key = tensor<1x?xi32>

// CHECK:       error: attn.index: wrong shape for query
func.func @query_along_keys() {
  %x = "attn.index"() {of = "query"} : () -> !per_key
  return
}

// -----

!scores = tensor<?x?xf32>
!rows = tensor<?x64xf16>
!deep = tensor<?x128xf16>

// CHECK:       error: attn.contract: operands must have one depth and element type
func.func @two_depths(%q: !rows, %k: !deep) {
  %x = "attn.contract"(%q, %k) : (!rows, !deep) -> !scores
  return
}

// -----

!rows = tensor<?x64xf16>
!sum = tensor<64x64xf32>

// CHECK:       error: attn.contract: the result must be queries by keys
func.func @tiled_scores(%q: !rows) {
  %x = "attn.contract"(%q, %q) : (!rows, !rows) -> !sum
  return
}

// -----

!scores = tensor<?x?xf32>
!key_keep = tensor<1x?xi1>

// CHECK:       error: attn.mask: the condition must be queries by keys
func.func @vector_condition(%s: !scores, %keep: !key_keep) {
  %x = "attn.mask"(%s, %keep) : (!scores, !key_keep) -> !scores
  return
}

// -----

!sum = tensor<64x64xf32>

// CHECK:       error: attn.softmax: scores must be queries by keys
func.func @tiled_softmax(%s: !sum, %factor: f32) {
  %x = "attn.softmax"(%s, %factor) : (!sum, f32) -> !sum
  return
}

// -----

!scores = tensor<?x?xf32>

// CHECK:       error: attn.softmax: the factor must be an f32 scalar
func.func @narrow_factor(%s: !scores, %factor: f16) {
  %x = "attn.softmax"(%s, %factor) : (!scores, f16) -> !scores
  return
}

// -----

!deep = tensor<?x128xf16>
!deep_out = tensor<?x128xf32>
!sum = tensor<64x64xf32>

// CHECK:       error: attn.mix: weights must be queries by keys
func.func @tiled_weights(%p: !sum, %v: !deep) {
  %x = "attn.mix"(%p, %v) : (!sum, !deep) -> !deep_out
  return
}

// -----

!scores = tensor<?x?xf32>
!rows = tensor<?x64xf16>
!deep_out = tensor<?x128xf32>

// CHECK:       error: attn.mix: the depth must be the values'
func.func @other_depth(%p: !scores, %v: !rows) {
  %x = "attn.mix"(%p, %v) : (!scores, !rows) -> !deep_out
  return
}
