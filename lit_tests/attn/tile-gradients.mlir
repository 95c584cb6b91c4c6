// RUN: attnc-opt %s --split-input-file --tile | FileCheck %s

!pairs = tensor<?x?xf32, "query,key">
!queries = tensor<?x64xf32, "query">
!keys = tensor<?x64xf32, "key">
!per_query = tensor<?x1xf32, "query">

// With keys resident, the loop takes each tile of queries once for every head of the group.
// A vector over the queries is loaded in one step and handed on in another.
// CHECK-LABEL: @keys_resident
// CHECK:       %[[K:[^ ]+]] = "tile.load"({{.*}}array = "k"{{.*}} -> tensor<64x64xf16>
// CHECK:       scf.for %[[TRIP:[^ ]+]] =
// CHECK:       arith.divui %[[TRIP]], %c3_i32
// CHECK:       arith.remui %[[TRIP]], %c3_i32
// CHECK:       "tile.lookup"({{.*}}array = "shift"{{.*}}step = "load.shift.0"{{.*}} -> tensor<1x32xf32>
// CHECK:       arith.select {{.*}}step = "offer.shift.0"
// CHECK:       %[[Q:[^ ]+]] = "tile.load"({{.*}}array = "q"{{.*}} -> tensor<32x64xf16>
// CHECK:       "tile.dot"(%[[K]], %[[Q]]) {step = "scores.0", transposed = true}
// CHECK:       "tile.dot"(%{{[^ ,)]+}}, %[[Q]], %{{[^ ,)]+}}) {step = "accumulate.0"}
// CHECK:       tile.stream = {masked = false, repeats = 3 : i64, rows = 32 : i64}
// CHECK:       head_blocks = 2 : i64, resident = "key"
module attributes {
  attn.target = {mma = "wgmma"}, attn.problem = {resident = "key"},
  attn.query = {heads = 6}, attn.key = {heads = 2},
  attn.schedule = {query_rows = 32, key_rows = 64}
} {
  func.func @keys_resident() {
    %q = "attn.operand"() {array = "q", stored = "f16"} : () -> !queries
    %k = "attn.operand"() {array = "k", stored = "f16"} : () -> !keys
    %s = "attn.contract"(%q, %k) {rounded = "f16"} : (!queries, !keys) -> !pairs
    %shift = "attn.vector"() {array = "shift", heads_first = true} : () -> !per_query
    %wide = "tile.broadcast"(%shift) : (!per_query) -> !pairs
    %w = arith.subf %s, %wide : !pairs
    %o = "attn.mix"(%w, %q) {rounded = "f16"} : (!pairs, !queries) -> !keys
    "attn.output"(%o) {array = "d_k", stored = "f16"} : (!keys) -> ()
    return
  }
}

// -----

!pairs = tensor<?x?xf32, "query,key">
!queries = tensor<?x128xf32, "query">
!keys = tensor<?x128xf32, "key">

// A mix over the resident axis is added to memory on each trip. 32 queries are too few for the rows of a
// product, so it computes the transpose.
// CHECK-LABEL: @contribution
// CHECK:       %[[K:[^ ]+]] = "tile.load"({{.*}}array = "k"
// CHECK:       %[[W:[^ ]+]] = arith.bitcast {{.*}}step = "publish.0"
// CHECK:       %[[PART:[^ ]+]] = "tile.dot"(%[[K]], %[[W]]) {left_transposed = true{{.*}} -> tensor<128x32xf32>
// CHECK:       %[[ROWS:[^ ]+]] = "tile.transpose"(%[[PART]]) {step = "offer.0"}
// CHECK:       "tile.add"(%[[ROWS]], {{.*}}array = "sums"{{.*}}step = "add.0"
module attributes {
  attn.target = {mma = "wgmma"}, attn.problem = {resident = "key"},
  attn.query = {heads = 1}, attn.key = {heads = 1},
  attn.schedule = {query_rows = 32, key_rows = 128}
} {
  func.func @contribution() {
    %q = "attn.operand"() {array = "q", stored = "f16"} : () -> !queries
    %k = "attn.operand"() {array = "k", stored = "f16"} : () -> !keys
    %s = "attn.contract"(%q, %k) {rounded = "f16"} : (!queries, !keys) -> !pairs
    %o = "attn.mix"(%s, %k) {rounded = "f16"} : (!pairs, !keys) -> !queries
    "attn.output"(%o) {array = "sums", stored = "f32", adds = true} : (!queries) -> ()
    return
  }
}

// -----

!queries = tensor<?x64xf32, "query">
!per_query = tensor<?x1xf32, "query">
!heads = tensor<?x1xi32, "query">

// With no sum over the keys there is no loop, and rows are read straight from memory.
// CHECK-LABEL: @no_loop
// CHECK-NOT:   scf.for
// CHECK:       %[[ROWS:[^ ]+]] = "tile.row"({{.*}}array = "q"
// CHECK:       "tile.reduce"(%[[ROWS]]) {kind = "sum"
// CHECK:       "tile.scatter"({{.*}}array = "totals"
module attributes {
  attn.target = {mma = "wgmma"},
  attn.query = {heads = 2}, attn.key = {heads = 2},
  attn.schedule = {query_rows = 32, key_rows = 32}
} {
  func.func @no_loop() {
    %q = "attn.operand"() {array = "q", stored = "f16"} : () -> !queries
    %sums = "attn.reduce"(%q) {kind = "sum", over = "column"} : (!queries) -> !per_query
    %head = "attn.index"() {of = "head"} : () -> !heads
    "attn.scatter"(%sums, %head) {array = "totals"} : (!per_query, !heads) -> ()
    return
  }
}
