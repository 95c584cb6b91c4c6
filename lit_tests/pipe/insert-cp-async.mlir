// RUN: attnc-opt %s --split-input-file --insert-cp-async | FileCheck %s

!slot = memref<64x64xf16, {channel = "ring", space = "smem"}>

// Rows past the count are not valid, and their indices are 0.
// CHECK-LABEL: @dense
// CHECK:       %[[ROW:[^ ]+]] = "tile.iota"() : () -> tensor<64x1xi32>
// CHECK:       %[[COUNT:[^ ]+]] = "tile.broadcast"(%arg3)
// CHECK:       %[[VALID:[^ ]+]] = arith.cmpi slt, %[[ROW]], %[[COUNT]]
// CHECK:       %[[BATCH:[^ ]+]] = arith.select %[[VALID]],
// CHECK:       %[[TOKEN:[^ ]+]] = arith.select %[[VALID]],
// CHECK:       %[[HEAD:[^ ]+]] = arith.select %[[VALID]],
// CHECK:       %[[SLOT:[^ ]+]] = "pipe.acquire"()
// CHECK-NEXT:  "pipe.gather"(%[[SLOT]], %arg4, %[[VALID]], %[[BATCH]], %[[TOKEN]], %[[HEAD]]) {array = "x", depth = 64 : i64}
// CHECK-NEXT:  "pipe.commit"(%[[SLOT]])
module attributes {attn.schedule = {copies = "cp_async"}} {
  func.func @dense(%batch: i32, %head: i32, %token: i32, %count: i32, %column: i32) {
    %slot = "pipe.acquire"() : () -> !slot
    "pipe.fill"(%slot, %batch, %head, %token, %count, %column) {array = "x", depth = 64} : (!slot, i32, i32, i32, i32, i32) -> ()
    "pipe.commit"(%slot) : (!slot) -> ()
    return
  }

  // A page outside the pool is not read. Pages are looked up before the wait for the slot.
  // CHECK-LABEL: @paged
  // CHECK:       %[[PAGE:[^ ]+]] = "tile.lookup"({{.*}}array = "page_table"
  // CHECK:       arith.cmpi sge, %[[PAGE]],
  // CHECK:       %[[POOL:[^ ]+]] = "tile.argument"() {formula = "x_size0"}
  // CHECK:       %[[POOLS:[^ ]+]] = "tile.broadcast"(%[[POOL]])
  // CHECK:       %[[INSIDE:[^ ]+]] = arith.cmpi slt, %[[PAGE]], %[[POOLS]]
  // CHECK:       %[[IN_POOL:[^ ]+]] = arith.andi %{{[^ ,)]+}}, %[[INSIDE]]
  // CHECK:       %[[VALID:[^ ]+]] = arith.andi %{{[^ ,)]+}}, %[[IN_POOL]]
  // CHECK:       %[[OUTER:[^ ]+]] = arith.select %[[VALID]], %[[PAGE]],
  // CHECK:       "pipe.acquire"()
  // CHECK-NEXT:  "pipe.gather"(%{{[^ ,)]+}}, %arg4, %[[VALID]], %[[OUTER]],
  func.func @paged(%batch: i32, %head: i32, %token: i32, %count: i32, %column: i32) {
    %slot = "pipe.acquire"() : () -> !slot
    "pipe.fill"(%slot, %batch, %head, %token, %count, %column) {array = "x", depth = 64, page_table = "page_table", page_size = 16} : (!slot, i32, i32, i32, i32, i32) -> ()
    "pipe.commit"(%slot) : (!slot) -> ()
    return
  }

  // Packed heads may run past the array's last head.
  // CHECK-LABEL: @packed
  // CHECK:       "tile.argument"() {formula = "x_size2"}
  // CHECK:       %[[REAL:[^ ]+]] = arith.cmpi slt
  // CHECK:       %[[VALID:[^ ]+]] = arith.andi %{{[^ ,)]+}}, %[[REAL]]
  // CHECK:       "pipe.gather"(%{{[^ ,)]+}}, %arg4, %[[VALID]],
  func.func @packed(%batch: i32, %head: i32, %token: i32, %count: i32, %column: i32) {
    %slot = "pipe.acquire"() : () -> !slot
    "pipe.fill"(%slot, %batch, %head, %token, %count, %column) {array = "x", depth = 64, heads = 4} : (!slot, i32, i32, i32, i32, i32) -> ()
    "pipe.commit"(%slot) : (!slot) -> ()
    return
  }
}

// -----

!slot = memref<64x64xf16, {channel = "ring", space = "smem"}>

// Fills are left for TMA unless the schedule says otherwise.
// CHECK-LABEL: @tma
// CHECK:       "pipe.fill"
func.func @tma(%batch: i32, %head: i32, %token: i32, %count: i32, %column: i32) {
  %slot = "pipe.acquire"() : () -> !slot
  "pipe.fill"(%slot, %batch, %head, %token, %count, %column) {array = "x", depth = 64} : (!slot, i32, i32, i32, i32, i32) -> ()
  "pipe.commit"(%slot) : (!slot) -> ()
  return
}
