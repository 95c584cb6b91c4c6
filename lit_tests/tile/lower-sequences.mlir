// RUN: attnc-opt %s --split-input-file --lower-sequences | FileCheck %s

module attributes {
  attn.query = {capacity = "tokens", lengths = "q_lens", offsets = "q_offsets", offset = "q_offset", aligned = "not has_q_offset"},
  attn.key = {capacity = "keys", lengths = "kv_lens", offsets = "kv_offsets", offset = "kv_offset", adds_other = "adds_new_keys"}
} {
  // A dense sequence starts at 0. Its length, if the call gives one, is clamped to the array.
  // CHECK-LABEL: @dense
  // CHECK-DAG:   %[[START:[^ ]+]] = arith.constant 0 : i32
  // CHECK-DAG:   %[[ROWS:[^ ]+]] = "tile.argument"() {formula = "tokens"}
  // CHECK:       %[[SIZE:[^ ]+]] = "tile.argument"() {formula = "q_lens_size0"}
  // CHECK:       %[[GIVEN:[^ ]+]] = arith.cmpi ne, %[[SIZE]],
  // CHECK:       %[[LENGTH:[^ ]+]] = scf.if %[[GIVEN]]
  // CHECK:       %[[READ:[^ ]+]] = "tile.lookup"(%arg0) {array = "q_lens"
  // CHECK:       %[[POSITIVE:[^ ]+]] = arith.maxsi %[[READ]], %c0_i32
  // CHECK:       arith.minsi %[[POSITIVE]], %[[ROWS]]
  // CHECK:       else
  // CHECK-NEXT:  scf.yield %[[ROWS]]
  // CHECK:       return %[[START]], %[[LENGTH]]
  func.func @dense(%batch: i32) -> (i32, i32) {
    %start = "tile.sequence"(%batch) {axis = "query", field = "start"} : (i32) -> i32
    %length = "tile.sequence"(%batch) {axis = "query", field = "length"} : (i32) -> i32
    return %start, %length : i32, i32
  }

  // Unless the call says otherwise, the last query lines up with the last key. The keys may leave out the new ones.
  // CHECK-LABEL: @aligned
  // CHECK:       %[[QUERIES:[^ ]+]] = scf.if
  // CHECK:       array = "q_lens"
  // CHECK:       %[[ADDS:[^ ]+]] = "tile.argument"() {formula = "adds_new_keys"}
  // CHECK:       %[[NEW:[^ ]+]] = arith.muli %[[QUERIES]], %[[ADDS]]
  // CHECK:       %[[KEYS:[^ ]+]] = scf.if
  // CHECK:       array = "kv_lens"
  // CHECK:       arith.addi %{{[^ ,)]+}}, %[[NEW]]
  // CHECK:       %[[ALIGNED:[^ ]+]] = arith.subi %[[KEYS]], %[[QUERIES]]
  // CHECK:       %[[GIVEN:[^ ]+]] = "tile.argument"() {formula = "q_offset"}
  // CHECK:       %[[DEFAULT:[^ ]+]] = arith.select %{{[^ ,)]+}}, %[[GIVEN]], %[[ALIGNED]]
  // CHECK:       array = "q_offsets"
  // CHECK:       scf.yield %[[DEFAULT]]
  func.func @aligned(%batch: i32) -> i32 {
    %offset = "tile.sequence"(%batch) {axis = "query", field = "offset"} : (i32) -> i32
    return %offset : i32
  }
}

// -----

// A ragged sequence ends neither before its start nor after the array.
// CHECK-LABEL: @ragged
// CHECK:       %[[FIRST:[^ ]+]] = "tile.lookup"(%arg0) {array = "cu_seqlens_q"
// CHECK:       %[[POSITIVE:[^ ]+]] = arith.maxsi %[[FIRST]], %c0_i32
// CHECK:       %[[START:[^ ]+]] = arith.minsi %[[POSITIVE]],
// CHECK:       %[[NEXT:[^ ]+]] = arith.addi %arg0, %c1_i32
// CHECK:       %[[LAST:[^ ]+]] = "tile.lookup"(%[[NEXT]]) {array = "cu_seqlens_q"
// CHECK:       %[[CAPACITY:[^ ]+]] = "tile.argument"() {formula = "tokens"}
// CHECK:       %[[AFTER:[^ ]+]] = arith.maxsi %[[LAST]], %[[START]]
// CHECK:       %[[END:[^ ]+]] = arith.minsi %[[AFTER]], %[[CAPACITY]]
// CHECK:       %[[ROWS:[^ ]+]] = arith.subi %[[END]], %[[START]]
// CHECK:       return %[[START]], %[[ROWS]]
module attributes {attn.query = {capacity = "tokens", starts = "cu_seqlens_q"}} {
  func.func @ragged(%batch: i32) -> (i32, i32) {
    %start = "tile.sequence"(%batch) {axis = "query", field = "start"} : (i32) -> i32
    %rows = "tile.sequence"(%batch) {axis = "query", field = "rows"} : (i32) -> i32
    return %start, %rows : i32, i32
  }
}

// -----

// A paged sequence is no longer than its row of the page table.
// CHECK-LABEL: @paged
// CHECK:       %[[CAPACITY:[^ ]+]] = "tile.argument"() {formula = "page_table_size1 * 16"}
// CHECK:       array = "kv_lens"
// CHECK:       arith.minsi %{{[^ ,)]+}}, %[[CAPACITY]]
module attributes {attn.key = {capacity = "page_table_size1 * 16", lengths = "kv_lens"}} {
  func.func @paged(%batch: i32) -> i32 {
    %length = "tile.sequence"(%batch) {axis = "key", field = "length"} : (i32) -> i32
    return %length : i32
  }
}
