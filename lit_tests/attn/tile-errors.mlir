// RUN: not attnc-opt %s --split-input-file --tile 2>&1 | FileCheck %s

!scores = tensor<?x?xf32, "query,key">
!queries = tensor<?x64xf32, "query">
!keys = tensor<?x64xf32, "key">

// CHECK:       error: a softmax can only be multiplied by one factor, and summed
// CHECK-NEXT:  help: move the other operation before the softmax, or after the sum
module attributes {
  attn.target = {mma = "wgmma"},
  attn.query = {heads = 1}, attn.key = {heads = 1},
  attn.schedule = {query_rows = 64, key_rows = 32}
} {
  func.func @squared_weights() {
    %q = "attn.operand"() {array = "q", stored = "f16"} : () -> !queries
    %k = "attn.operand"() {array = "k", stored = "f16"} : () -> !keys
    %s = "attn.contract"(%q, %k) {rounded = "f16"} : (!queries, !keys) -> !scores
    %v = "attn.operand"() {array = "v", stored = "f16"} : () -> !keys
    %one = arith.constant 1.0 : f32
    %p = "attn.softmax"(%s, %one) : (!scores, f32) -> !scores
    %square = arith.mulf %p, %p : !scores
    %o = "attn.mix"(%square, %v) {rounded = "f16"} : (!scores, !keys) -> !queries
    "attn.output"(%o) {array = "out", stored = "f16"} : (!queries) -> ()
    return
  }
}

// -----

!scores = tensor<?x?xf32, "query,key">
!queries = tensor<?x64xf32, "query">
!keys = tensor<?x64xf32, "key">
!per_query = tensor<?x1xf32, "query">

// CHECK:       error: a softmax's weights can only be summed
// CHECK-NEXT:  help: take the scores' maximum
module attributes {
  attn.target = {mma = "wgmma"},
  attn.query = {heads = 1}, attn.key = {heads = 1},
  attn.schedule = {query_rows = 64, key_rows = 32}
} {
  func.func @largest_weight() {
    %q = "attn.operand"() {array = "q", stored = "f16"} : () -> !queries
    %k = "attn.operand"() {array = "k", stored = "f16"} : () -> !keys
    %s = "attn.contract"(%q, %k) {rounded = "f16"} : (!queries, !keys) -> !scores
    %one = arith.constant 1.0 : f32
    %p = "attn.softmax"(%s, %one) : (!scores, f32) -> !scores
    %top = "attn.reduce"(%p) {kind = "max", over = "key"} : (!scores) -> !per_query
    "attn.output"(%top) {array = "top", stored = "f32"} : (!per_query) -> ()
    return
  }
}

// -----

!scores = tensor<?x?xf32, "query,key">
!queries = tensor<?x64xf32, "query">
!keys = tensor<?x64xf32, "key">
!per_query = tensor<?x1xf32, "query">

// CHECK:       error: this needs a reduction's result at each step of it
// CHECK-NEXT:  help: make two calls
module attributes {
  attn.target = {mma = "wgmma"},
  attn.query = {heads = 1}, attn.key = {heads = 1},
  attn.schedule = {query_rows = 64, key_rows = 32}
} {
  func.func @two_passes() {
    %q = "attn.operand"() {array = "q", stored = "f16"} : () -> !queries
    %k = "attn.operand"() {array = "k", stored = "f16"} : () -> !keys
    %s = "attn.contract"(%q, %k) {rounded = "f16"} : (!queries, !keys) -> !scores
    %v = "attn.operand"() {array = "v", stored = "f16"} : () -> !keys
    %top = "attn.reduce"(%s) {kind = "max", over = "key"} : (!scores) -> !per_query
    %wide = "tile.broadcast"(%top) : (!per_query) -> !scores
    %t = arith.subf %s, %wide : !scores
    %o = "attn.mix"(%t, %v) {rounded = "f16"} : (!scores, !keys) -> !queries
    "attn.output"(%o) {array = "out", stored = "f16"} : (!queries) -> ()
    return
  }
}

// -----

!scores = tensor<?x?xf32, "query,key">
!queries = tensor<?x64xf32, "query">
!keys = tensor<?x64xf32, "key">

// CHECK:       error: this reduces over the resident axis
// CHECK-NEXT:  help: make the other axis resident
module attributes {
  attn.target = {mma = "wgmma"},
  attn.query = {heads = 1}, attn.key = {heads = 1},
  attn.schedule = {query_rows = 64, key_rows = 32}
} {
  func.func @over_queries() {
    %q = "attn.operand"() {array = "q", stored = "f16"} : () -> !queries
    %k = "attn.operand"() {array = "k", stored = "f16"} : () -> !keys
    %s = "attn.contract"(%q, %k) {rounded = "f16"} : (!queries, !keys) -> !scores
    %o = "attn.mix"(%s, %q) {rounded = "f16"} : (!scores, !queries) -> !keys
    "attn.output"(%o) {array = "out", stored = "f16"} : (!keys) -> ()
    return
  }
}

// -----

!scores = tensor<?x?xf32, "query,key">
!queries = tensor<?x64xf32, "query">
!keys = tensor<?x64xf32, "key">

// CHECK:       error: an output cannot have the streamed axis
// CHECK-NEXT:  help: reduce over it
module attributes {
  attn.target = {mma = "wgmma"},
  attn.query = {heads = 1}, attn.key = {heads = 1},
  attn.schedule = {query_rows = 64, key_rows = 32}
} {
  func.func @every_score() {
    %q = "attn.operand"() {array = "q", stored = "f16"} : () -> !queries
    %k = "attn.operand"() {array = "k", stored = "f16"} : () -> !keys
    %s = "attn.contract"(%q, %k) {rounded = "f16"} : (!queries, !keys) -> !scores
    "attn.output"(%s) {array = "out", stored = "f16"} : (!scores) -> ()
    return
  }
}

// -----

!scores = tensor<?x?xf32, "query,key">
!queries = tensor<?x64xf32, "query">
!keys = tensor<?x64xf32, "key">

// CHECK:       error: 64 columns do not make 2 tiles
// CHECK-NEXT:  help: use fewer
module attributes {
  attn.target = {mma = "wgmma"},
  attn.query = {heads = 1}, attn.key = {heads = 1},
  attn.schedule = {query_rows = 64, key_rows = 32, column_tiles = 2}
} {
  func.func @too_many_column_tiles() {
    %q = "attn.operand"() {array = "q", stored = "f16"} : () -> !queries
    %k = "attn.operand"() {array = "k", stored = "f16"} : () -> !keys
    %s = "attn.contract"(%q, %k) {rounded = "f16"} : (!queries, !keys) -> !scores
    %v = "attn.operand"() {array = "v", stored = "f16"} : () -> !keys
    %o = "attn.mix"(%s, %v) {rounded = "f16"} : (!scores, !keys) -> !queries
    "attn.output"(%o) {array = "out", stored = "f16"} : (!queries) -> ()
    return
  }
}

// -----

!scores = tensor<?x?xf32, "query,key">
!queries = tensor<?x64xf32, "query">
!keys = tensor<?x64xf32, "key">
!cut_queries = tensor<?x32xf32, "query">
!cut_keys = tensor<?x32xf32, "key">

// CHECK:       error: cannot contract columns 8 to 40 of k
// CHECK-NEXT:  help: cut at multiples of 16
module attributes {
  attn.target = {mma = "wgmma"},
  attn.query = {heads = 1}, attn.key = {heads = 1},
  attn.schedule = {query_rows = 64, key_rows = 32}
} {
  func.func @odd_cut() {
    %q = "attn.operand"() {array = "q", stored = "f16"} : () -> !queries
    %k = "attn.operand"() {array = "k", stored = "f16"} : () -> !keys
    %a = "tile.slice"(%q) : (!queries) -> !cut_queries
    %b = "tile.slice"(%k) {start = 8} : (!keys) -> !cut_keys
    %s = "attn.contract"(%a, %b) {rounded = "f16"} : (!cut_queries, !cut_keys) -> !scores
    %o = "attn.mix"(%s, %k) {rounded = "f16"} : (!scores, !keys) -> !queries
    "attn.output"(%o) {array = "out", stored = "f16"} : (!queries) -> ()
    return
  }
}

// -----

!scores = tensor<?x?xf32, "query,key">
!queries = tensor<?x64xf32, "query">
!keys = tensor<?x64xf32, "key">
!deep = tensor<?x128xf32, "key">
!deep_out = tensor<?x128xf32, "query">

// CHECK:       error: columns 0 to 128 of v are not within one load
// CHECK-NEXT:  help: make load_columns a multiple of a column tile's width
module attributes {
  attn.target = {mma = "wgmma"},
  attn.query = {heads = 1}, attn.key = {heads = 1},
  attn.schedule = {query_rows = 64, key_rows = 32, load_columns = 64}
} {
  func.func @narrow_loads() {
    %q = "attn.operand"() {array = "q", stored = "f16"} : () -> !queries
    %k = "attn.operand"() {array = "k", stored = "f16"} : () -> !keys
    %s = "attn.contract"(%q, %k) {rounded = "f16"} : (!queries, !keys) -> !scores
    %v = "attn.operand"() {array = "v", stored = "f16"} : () -> !deep
    %o = "attn.mix"(%s, %v) {rounded = "f16"} : (!scores, !deep) -> !deep_out
    "attn.output"(%o) {array = "out", stored = "f16"} : (!deep_out) -> ()
    return
  }
}

// -----

!scores = tensor<?x?xf32, "query,key">
!queries = tensor<?x64xf32, "query">
!keys = tensor<?x64xf32, "key">

// CHECK:       error: q is not plain e4m3
// CHECK-NEXT:  help: use fp8_mma=False
module attributes {
  attn.target = {mma = "wgmma"},
  attn.query = {heads = 1}, attn.key = {heads = 1},
  attn.schedule = {query_rows = 64, key_rows = 32}
} {
  func.func @wide_operands() {
    %q = "attn.operand"() {array = "q", stored = "f16"} : () -> !queries
    %k = "attn.operand"() {array = "k", stored = "f16"} : () -> !keys
    %s = "attn.contract"(%q, %k) {rounded = "e4m3"} : (!queries, !keys) -> !scores
    %v = "attn.operand"() {array = "v", stored = "f16"} : () -> !keys
    %o = "attn.mix"(%s, %v) {rounded = "f16"} : (!scores, !keys) -> !queries
    "attn.output"(%o) {array = "out", stored = "f16"} : (!queries) -> ()
    return
  }
}
