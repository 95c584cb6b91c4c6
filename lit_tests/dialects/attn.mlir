// RUN: not attnc-opt %s --split-input-file 2>&1 | FileCheck %s
// What the attn ops' verifiers reject.

// CHECK:       error: attn.operand: the result must have tokens and columns
func.func @no_tokens() {
  %x = "attn.operand"() {array = "q", stored = "f16"} : () -> tensor<64x64xf32>
  return
}

// -----

// CHECK:       error: tensor<?x64xf32> must name the axis of each ?
func.func @unnamed_axis() {
  %x = "attn.operand"() {array = "q", stored = "f16"} : () -> tensor<?x64xf32>
  return
}

// -----

// CHECK:       error: attn.index: `of` must be one of batch, kv_head,
func.func @unknown_index() {
  %x = "attn.index"() {of = "layer"} : () -> i32
  return
}

// -----

!per_key = tensor<1x?xi32, "key">

// CHECK:       error: attn.index: wrong shape for query
func.func @query_along_keys() {
  %x = "attn.index"() {of = "query"} : () -> !per_key
  return
}

// -----

!scores = tensor<?x?xf32, "query,key">
!queries = tensor<?x64xf32, "query">
!deep = tensor<?x128xf32, "key">

// CHECK:       error: attn.contract: operands must have one depth
func.func @two_depths(%q: !queries, %k: !deep) {
  %x = "attn.contract"(%q, %k) {rounded = "f16"} : (!queries, !deep) -> !scores
  return
}

// -----

!queries = tensor<?x64xf32, "query">
!keys = tensor<?x64xf32, "key">
!sum = tensor<64x64xf32>

// CHECK:       error: attn.contract: the result must be queries by keys
func.func @tiled_scores(%q: !queries, %k: !keys) {
  %x = "attn.contract"(%q, %k) {rounded = "f16"} : (!queries, !keys) -> !sum
  return
}

// -----

!scores = tensor<?x?xf32, "query,key">
!key_keep = tensor<1x?xi1, "key">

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

!scores = tensor<?x?xf32, "query,key">

// CHECK:       error: attn.softmax: needs one f32 factor a row
func.func @narrow_factor(%s: !scores, %factor: f16) {
  %x = "attn.softmax"(%s, %factor) : (!scores, f16) -> !scores
  return
}

// -----

!deep = tensor<?x128xf32, "key">
!deep_out = tensor<?x128xf32, "query">
!sum = tensor<64x64xf32>

// CHECK:       error: attn.mix: weights must be queries by keys
func.func @tiled_weights(%p: !sum, %v: !deep) {
  %x = "attn.mix"(%p, %v) {rounded = "f16"} : (!sum, !deep) -> !deep_out
  return
}

// -----

!scores = tensor<?x?xf32, "query,key">
!keys = tensor<?x64xf32, "key">
!deep_out = tensor<?x128xf32, "query">

// CHECK:       error: attn.mix: the depth must be the values'
func.func @other_depth(%p: !scores, %v: !keys) {
  %x = "attn.mix"(%p, %v) {rounded = "f16"} : (!scores, !keys) -> !deep_out
  return
}

// -----

!scores = tensor<?x?xf32, "query,key">
!keys = tensor<?x64xf32, "key">

// CHECK:       error: attn.mix: the result must have the axis that the values lack
func.func @same_axis(%p: !scores, %v: !keys) {
  %x = "attn.mix"(%p, %v) {rounded = "f16"} : (!scores, !keys) -> !keys
  return
}

// -----

!scores = tensor<?x?xf32, "query,key">
!keys = tensor<?x64xf32, "key">

// CHECK:       error: attn.contract: the operands' rows must be queries, then keys
func.func @keys_by_keys(%k: !keys) {
  %x = "attn.contract"(%k, %k) {rounded = "f16"} : (!keys, !keys) -> !scores
  return
}

// -----

!scores = tensor<?x?xf32, "query,key">
!per_key = tensor<1x?xf32, "key">

// CHECK:       error: attn.reduce: the result must lack only the axis key
func.func @wrong_axis_left(%s: !scores) {
  %x = "attn.reduce"(%s) {kind = "sum", over = "key"} : (!scores) -> !per_key
  return
}

// -----

!scores = tensor<?x?xf32, "query,key">
!per_query = tensor<?x1xf32, "query">

// CHECK:       error: attn.lse: the operand must be a softmax
func.func @lse_of_scores(%s: !scores) {
  %x = "attn.lse"(%s) : (!scores) -> !per_query
  return
}
