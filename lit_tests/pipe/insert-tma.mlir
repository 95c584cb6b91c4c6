// RUN: attnc-opt %s --insert-tma | FileCheck %s

!slot = memref<64x64xf16, {channel = "ring", space = "smem"}>
!wide = memref<64x128xf16, {channel = "ring", space = "smem"}>
!left = memref<128x64xf16, {channel = "left", space = "smem"}>
!sum = memref<128x128xf32, {channel = "sum", space = "tmem"}>

// One box for each 128 bytes of a row. It starts 64 - count rows in, and the byte offset takes that back.
// CHECK-LABEL: @dense
// CHECK:       %[[ONE:[^ ]+]] = "pipe.elect"()
// CHECK:       %[[COUNT:[^ ]+]] = arith.minsi %{{[^ ,)]+}}, %c64_i32
// CHECK:       %[[SKIPPED:[^ ]+]] = arith.subi %c64_i32{{.*}}, %[[COUNT]]
// CHECK:       arith.subi %{{[^ ,)]+}}, %[[SKIPPED]]
// CHECK:       %[[SLOT:[^ ]+]] = "pipe.acquire"()
// CHECK-NEXT:  "pipe.expect_bytes"(%[[SLOT]]) {size = 16384 : i64}
// CHECK:       "pipe.tma_load"(%[[SLOT]], %[[ONE]], %{{[^ ,)]+}}, %c0_i32{{.*}}, %[[SKIPPED]], %arg1, %[[LOW:[^ ,:)]+]], %[[HIGH:[^ ,:)]+]])
// CHECK-SAME:  address = "x", box = [64, 64, 1, 1, 1], dims = ["128", "64", "x_size2",
// CHECK-SAME:  strides = ["x_stride1 * 2", "x_stride2 * 2",
// CHECK:       "pipe.tma_load"(%[[SLOT]], %[[ONE]], %{{[^ ,)]+}}, %c64_i32{{.*}}, %[[SKIPPED]], %arg1, %[[LOW]], %[[HIGH]])
// CHECK-NEXT:  return
func.func @dense(%batch: i32, %head: i32, %token: i32, %count: i32, %column: i32) {
  %slot = "pipe.acquire"() : () -> !wide
  "pipe.fill"(%slot, %batch, %head, %token, %count, %column) {array = "x", depth = 128} : (!wide, i32, i32, i32, i32, i32) -> ()
  "pipe.commit"(%slot) : (!wide) -> ()
  return
}

// Each of four lanes looks up one page before the wait for the slot, and one lane then copies them all.
// A page outside the pool has no rows.
// CHECK-LABEL: @paged
// CHECK:       arith.muli %{{[^ ,)]+}}, %c16_i32
// CHECK:       %[[PAGE:[^ ]+]] = "tile.lookup"(%arg0, %{{[^ ,)]+}}) {array = "page_table"
// CHECK:       arith.cmpi sge, %[[PAGE]], %c0_i32
// CHECK:       %[[COUNT:[^ ]+]] = arith.select %{{[^ ,)]+}}, %{{[^ ,)]+}}, %c0_i32
// CHECK:       %[[SKIPPED:[^ ]+]] = arith.subi %c16_i32{{.*}}, %[[COUNT]]
// CHECK:       %[[SLOT:[^ ]+]] = "pipe.acquire"()
// CHECK:       %[[ONE:[^ ]+]] = "pipe.elect"()
// CHECK:       %[[FIRST:[^ ]+]] = nvvm.shfl.sync idx %{{[^ ,)]+}}, %[[SKIPPED]], %c0_i32
// CHECK:       "pipe.tma_load"(%[[SLOT]], %[[ONE]], {{.*}}, %[[FIRST]], %arg1,{{.*}}box = [64, 16, 1, 1, 1]
// CHECK-COUNT-3: "pipe.tma_load"(%[[SLOT]], %[[ONE]],
// CHECK-NEXT:  return
func.func @paged(%batch: i32, %head: i32, %token: i32, %count: i32, %column: i32) {
  %slot = "pipe.acquire"() : () -> !slot
  "pipe.fill"(%slot, %batch, %head, %token, %count, %column) {array = "x", depth = 64, page_table = "page_table", page_size = 16} : (!slot, i32, i32, i32, i32, i32) -> ()
  "pipe.commit"(%slot) : (!slot) -> ()
  return
}

// With many pages, each lane copies its own.
// CHECK-LABEL: @small_pages
// CHECK:       %[[HAS_BOX:[^ ]+]] = arith.cmpi slt, %{{[^ ,)]+}}, %c64_i32
// CHECK-COUNT-2: "pipe.tma_load"(%{{[^ ,)]+}}, %[[HAS_BOX]], {{.*}}box = [64, 4, 1, 1, 1]
// CHECK-NEXT:  return
func.func @small_pages(%batch: i32, %head: i32, %token: i32, %count: i32, %column: i32) {
  %slot = "pipe.acquire"() : () -> !wide
  "pipe.fill"(%slot, %batch, %head, %token, %count, %column) {array = "x", depth = 128, page_table = "page_table", page_size = 4} : (!wide, i32, i32, i32, i32, i32) -> ()
  "pipe.commit"(%slot) : (!wide) -> ()
  return
}

// Packed heads vary fastest.
// CHECK-LABEL: @packed
// CHECK:       "pipe.tma_load"({{.*}}, %arg1, %{{[^ ,)]+}}, %{{[^ ,)]+}}, %{{[^ ,)]+}}){{.*}}box = [64, 4, 16, 1, 1]
func.func @packed(%batch: i32, %head: i32, %token: i32, %count: i32, %column: i32) {
  %slot = "pipe.acquire"() : () -> !slot
  "pipe.fill"(%slot, %batch, %head, %token, %count, %column) {array = "x", depth = 64, heads = 4} : (!slot, i32, i32, i32, i32, i32) -> ()
  "pipe.commit"(%slot) : (!slot) -> ()
  return
}

// Each CTA copies half of the rows to both, and expects all of them.
// CHECK-LABEL: @multicast
// CHECK:       %[[RANK:[^ ]+]] = nvvm.read.ptx.sreg.cluster.ctarank
// CHECK:       %[[ROW:[^ ]+]] = arith.muli %[[RANK]], %c32_i32
// CHECK:       "pipe.expect_bytes"(%{{[^ ,)]+}}) {size = 8192 : i64}
// CHECK:       "pipe.tma_load"(%{{[^ ,)]+}}, %{{[^ ,)]+}}, %[[ROW]],{{.*}}box = [64, 32, 1, 1, 1]{{.*}}to = "all"
func.func @multicast(%batch: i32, %head: i32, %token: i32, %count: i32, %column: i32) attributes {cluster = 2} {
  %slot = "pipe.acquire"() : () -> !slot
  "pipe.fill"(%slot, %batch, %head, %token, %count, %column) {array = "x", depth = 64, multicast = true} : (!slot, i32, i32, i32, i32, i32) -> ()
  "pipe.commit"(%slot) : (!slot) -> ()
  return
}

// The leader of a pair issues the MMA, so it counts the bytes of both CTAs.
// CHECK-LABEL: @pair
// CHECK:       "pipe.expect_bytes"(%{{[^ ,)]+}}) {size = 16384 : i64}
// CHECK:       "pipe.tma_load"({{.*}}box = [64, 64, 1, 1, 1]{{.*}}to = "leader"
func.func @pair(%batch: i32, %head: i32, %token: i32, %count: i32, %column: i32, %a: !left, %sum: !sum, %adds: i1) attributes {cluster = 2} {
  %slot = "pipe.acquire"() : () -> !slot
  "pipe.fill"(%slot, %batch, %head, %token, %count, %column) {array = "x", depth = 64} : (!slot, i32, i32, i32, i32, i32) -> ()
  "pipe.commit"(%slot) : (!slot) -> ()
  %b = "pipe.wait"() : () -> !slot
  "pipe.dot_into"(%a, %b, %sum, %adds) {ctas = 2} : (!left, !slot, !sum, i1) -> ()
  return
}
