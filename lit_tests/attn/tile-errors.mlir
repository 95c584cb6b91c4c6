// RUN: not attnc-opt %s --split-input-file --tile 2>&1 | FileCheck %s

!out = tensor<?x64xf32>

// CHECK:       error: the program has 0 products with values and 1 outputs
// CHECK-NEXT:  help: it needs exactly one of each
func.func @no_mix(%o: !out) {
  "attn.output"(%o) {stored = "f16"} : (!out) -> ()
  return
}

// -----

!scores = tensor<?x?xf32>
!rows = tensor<?x64xf16>
!out = tensor<?x64xf32>

// CHECK:       error: a softmax must be multiplied by the values and nothing else
// CHECK-NEXT:  help: move the other operation before the softmax, or after the product
func.func @squared_weights(%s: !scores, %factor: f32, %v: !rows) {
  %p = "attn.softmax"(%s, %factor) : (!scores, f32) -> !scores
  %square = arith.mulf %p, %p : !scores
  %o = "attn.mix"(%square, %v) : (!scores, !rows) -> !out
  "attn.output"(%o) {stored = "f16"} : (!out) -> ()
  return
}

// -----

!scores = tensor<?x?xf32>
!rows = tensor<?x64xf16>
!out = tensor<?x64xf32>

// CHECK:       error: 64 columns do not make 2 tiles
// CHECK-NEXT:  help: use fewer
module attributes {
  attn.target = {mma = "wgmma"},
  attn.problem = {q_heads = 1, kv_heads = 1},
  attn.schedule = {query_rows = 64, key_rows = 32, column_tiles = 2}
} {
  func.func @too_many_column_tiles() {
    %q = "attn.operand"() {array = "q", axis = "query", depth = 64} : () -> !rows
    %k = "attn.operand"() {array = "k", axis = "key", depth = 64} : () -> !rows
    %s = "attn.contract"(%q, %k) : (!rows, !rows) -> !scores
    %v = "attn.operand"() {array = "v", axis = "key", depth = 64} : () -> !rows
    %o = "attn.mix"(%s, %v) : (!scores, !rows) -> !out
    "attn.output"(%o) {stored = "f16"} : (!out) -> ()
    return
  }
}

// -----

!scores = tensor<?x?xf32>
!rows = tensor<?x64xf16>
!out = tensor<?x64xf32>
!cut = tensor<?x32xf16>

// CHECK:       error: cannot contract columns 8 to 40 of k
// CHECK-NEXT:  help: cut at multiples of 16
module attributes {
  attn.target = {mma = "wgmma"},
  attn.problem = {q_heads = 1, kv_heads = 1},
  attn.schedule = {query_rows = 64, key_rows = 32}
} {
  func.func @odd_cut() {
    %q = "attn.operand"() {array = "q", axis = "query", depth = 32} : () -> !cut
    %k = "attn.operand"() {array = "k", axis = "key", depth = 64, start = 8} : () -> !cut
    %s = "attn.contract"(%q, %k) : (!cut, !cut) -> !scores
    %v = "attn.operand"() {array = "v", axis = "key", depth = 64} : () -> !rows
    %o = "attn.mix"(%s, %v) : (!scores, !rows) -> !out
    "attn.output"(%o) {stored = "f16"} : (!out) -> ()
    return
  }
}

// -----

!scores = tensor<?x?xf32>
!rows = tensor<?x64xf16>
!deep = tensor<?x128xf16>
!deep_out = tensor<?x128xf32>

// CHECK:       error: columns 0 to 128 of v are not within one load
// CHECK-NEXT:  help: make load_columns a multiple of a column tile's width
module attributes {
  attn.target = {mma = "wgmma"},
  attn.problem = {q_heads = 1, kv_heads = 1},
  attn.schedule = {query_rows = 64, key_rows = 32, load_columns = 64}
} {
  func.func @narrow_loads() {
    %q = "attn.operand"() {array = "q", axis = "query", depth = 64} : () -> !rows
    %k = "attn.operand"() {array = "k", axis = "key", depth = 64} : () -> !rows
    %s = "attn.contract"(%q, %k) : (!rows, !rows) -> !scores
    %v = "attn.operand"() {array = "v", axis = "key", depth = 128} : () -> !deep
    %o = "attn.mix"(%s, %v) : (!scores, !deep) -> !deep_out
    "attn.output"(%o) {stored = "f16"} : (!deep_out) -> ()
    return
  }
}

// -----

!scores = tensor<?x?xf32>
!rows = tensor<?x64xf16>
!out = tensor<?x64xf32>

// CHECK:       error: only an operand array can be multiplied
// CHECK-NEXT:  help: apply this to the product
module attributes {
  attn.target = {mma = "wgmma"},
  attn.problem = {q_heads = 1, kv_heads = 1},
  attn.schedule = {query_rows = 64, key_rows = 32}
} {
  func.func @computed_values() {
    %q = "attn.operand"() {array = "q", axis = "query", depth = 64} : () -> !rows
    %k = "attn.operand"() {array = "k", axis = "key", depth = 64} : () -> !rows
    %s = "attn.contract"(%q, %k) : (!rows, !rows) -> !scores
    %one = arith.constant 1.0 : f16
    %v = "tile.broadcast"(%one) : (f16) -> !rows
    %o = "attn.mix"(%s, %v) : (!scores, !rows) -> !out
    "attn.output"(%o) {stored = "f16"} : (!out) -> ()
    return
  }
}

// -----

!scores = tensor<?x?xf32>
!rows = tensor<?x64xf16>
!out = tensor<?x64xf32>

// CHECK:       error: tile.exp2 does not work element by element
module attributes {
  attn.target = {mma = "wgmma"},
  attn.problem = {q_heads = 1, kv_heads = 1},
  attn.schedule = {query_rows = 64, key_rows = 32}
} {
  func.func @foreign_op() {
    %q = "attn.operand"() {array = "q", axis = "query", depth = 64} : () -> !rows
    %k = "attn.operand"() {array = "k", axis = "key", depth = 64} : () -> !rows
    %s = "attn.contract"(%q, %k) : (!rows, !rows) -> !scores
    %v = "attn.operand"() {array = "v", axis = "key", depth = 64} : () -> !rows
    %e = "tile.exp2"(%s) : (!scores) -> !scores
    %o = "attn.mix"(%e, %v) : (!scores, !rows) -> !out
    "attn.output"(%o) {stored = "f16"} : (!out) -> ()
    return
  }
}
