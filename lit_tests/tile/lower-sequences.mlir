// RUN: attnc-opt %s --split-input-file --lower-sequences | FileCheck %s

// A dense sequence starts at 0. Its length, if the call gives one, is clamped to the array.
// CHECK-LABEL: @dense
// CHECK-DAG:   %[[START:[^ ]+]] = arith.constant 0 : i32
// CHECK-DAG:   %[[ROWS:[^ ]+]] = "tile.argument"() {formula = "q_size1"}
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
  %start = "tile.sequence"(%batch) {field = "q_start"} : (i32) -> i32
  %length = "tile.sequence"(%batch) {field = "q_len"} : (i32) -> i32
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
  %offset = "tile.sequence"(%batch) {field = "q_offset"} : (i32) -> i32
  return %offset : i32
}

// -----

// A ragged sequence ends neither before its start nor after the array.
// CHECK-LABEL: @ragged
// CHECK:       %[[FIRST:[^ ]+]] = "tile.lookup"(%arg0) {array = "cu_seqlens_q"
// CHECK:       %[[POSITIVE:[^ ]+]] = arith.maxsi %[[FIRST]], %c0_i32
// CHECK:       %[[START:[^ ]+]] = arith.minsi %[[POSITIVE]],
// CHECK:       %[[NEXT:[^ ]+]] = arith.addi %arg0, %c1_i32
// CHECK:       %[[LAST:[^ ]+]] = "tile.lookup"(%[[NEXT]]) {array = "cu_seqlens_q"
// CHECK:       %[[CAPACITY:[^ ]+]] = "tile.argument"() {formula = "q_size1"}
// CHECK:       %[[AFTER:[^ ]+]] = arith.maxsi %[[LAST]], %[[START]]
// CHECK:       %[[END:[^ ]+]] = arith.minsi %[[AFTER]], %[[CAPACITY]]
// CHECK:       %[[ROWS:[^ ]+]] = arith.subi %[[END]], %[[START]]
// CHECK:       return %[[START]], %[[ROWS]]
module attributes {attn.problem = {ragged_queries = true}} {
  func.func @ragged(%batch: i32) -> (i32, i32) {
    %start = "tile.sequence"(%batch) {field = "q_start"} : (i32) -> i32
    %rows = "tile.sequence"(%batch) {field = "q_rows"} : (i32) -> i32
    return %start, %rows : i32, i32
  }
}

// -----

// A paged sequence is no longer than its row of the page table.
// CHECK-LABEL: @paged
// CHECK:       %[[CAPACITY:[^ ]+]] = "tile.argument"() {formula = "page_table_size1 * 16"}
// CHECK:       array = "kv_lens"
// CHECK:       arith.minsi %{{[^ ,)]+}}, %[[CAPACITY]]
module attributes {attn.problem = {page_size = 16}} {
  func.func @paged(%batch: i32) -> i32 {
    %length = "tile.sequence"(%batch) {field = "kv_len"} : (i32) -> i32
    return %length : i32
  }
}
