// RUN: attnc-opt %s --classify-tiles | FileCheck %s

!data = tensor<1x64xf32>
!keep = tensor<1x64xi1>
!keys = tensor<1x64xi32>

// With no empty tiles, visit n is tile lower + n. The mask applies unless the tile's last key is kept.
// CHECK-LABEL: @every_tile
// CHECK:       %[[COUNT:[^ ]+]] = arith.subi %arg3, %arg2
// CHECK:       %[[FIRST:[^ ]+]] = arith.select %{{[^ ,)]+}}, %arg2, %{{[^ ,)]+}}
// CHECK:       %[[VISITS:[^ ]+]] = arith.maxsi %[[COUNT]], %c1_i32
// CHECK:       scf.for %[[N:[^ ,:)]+]] = %c0_i32{{.*}} to %[[VISITS]] {{.*}} iter_args(%[[OLD:[^ ,:)]+]] = %arg0)
// CHECK:       %[[TILE:[^ ]+]] = arith.addi %[[FIRST]], %[[N]]
// CHECK:       %[[LAST:[^ ]+]] = arith.addi %[[TILE]], %c63_i32
// CHECK:       %[[WHOLE:[^ ]+]] = arith.cmpi slt, %[[LAST]], %arg4
// CHECK:       %[[PARTIAL:[^ ]+]] = arith.xori %[[WHOLE]], %true
// CHECK:       %[[RARE:[^ ]+]] = llvm.intr.expect %[[PARTIAL]], %false
// CHECK:       %[[NEW:[^ ]+]] = scf.if %[[RARE]]
// CHECK:       %[[KEEP:[^ ]+]] = arith.cmpi slt, {{.*}} : tensor<1x64xi32>
// CHECK:       arith.select %[[KEEP]], %[[OLD]],
// CHECK:       else
// CHECK-NEXT:  scf.yield %[[OLD]]
// CHECK:       scf.yield %[[NEW]]
func.func @every_tile(%x: !data, %fill: f32, %lower: i32, %upper: i32, %limit: i32) {
  %c1 = arith.constant 1 : i32
  "tile.work"() ({
  ^bb0(%batch: i32, %head: i32, %block: i32):
    %r = scf.for %i = %lower to %upper step %c1 iter_args(%old = %x) -> (!data) : i32 {
      %first = "tile.broadcast"(%i) : (i32) -> !keys
      %iota = "tile.iota"() : () -> !keys
      %key = arith.addi %first, %iota overflow<nsw> : !keys
      %end = "tile.broadcast"(%limit) : (i32) -> !keys
      %keep = arith.cmpi slt, %key, %end : !keys
      %new = "tile.mask"(%old, %keep, %fill) : (!data, !keep, f32) -> !data
      scf.yield %new : !data
    } {tile.stream = {rows = 64, masked = false}}
    gpu.yield %r : !data
  }) {head_blocks = 4, tokens = 64, streamed_bytes = 256} : () -> ()
  return
}

// Under a mask, the plan counts the visible tiles by ballot, and keeps the first ballots that have any.
// A visit takes the lowest bit. It belongs to no step, so each role makes the later ballots for itself.
// CHECK-LABEL: @visible_tiles
// CHECK:       %[[SURVEY:[^ :]+]]:4 = scf.for %{{[^ ,)]+}} = %arg2 to %arg3 step %c32_i32
// CHECK:       %[[VISIBLE:[^ ]+]] = nvvm.vote.sync ballot
// CHECK:       math.ctpop %[[VISIBLE]]
// CHECK:       %[[VISITS:[^ ]+]] = arith.maxsi %[[SURVEY]]#0, %c1_i32{{.*}}step = "plan"
// CHECK:       scf.for %{{[^ ,)]+}} = %c0_i32{{.*}} to %[[VISITS]]
// CHECK-NOT:   step = "plan"
// CHECK:       %[[STATE:[^ ,:)]+]]:3 = scf.while
// CHECK:       nvvm.vote.sync ballot
// CHECK:       %[[BIT:[^ ]+]] = math.cttz %[[STATE]]#1 : i32
// CHECK:       %[[TILE:[^ ]+]] = arith.addi %[[STATE]]#0, %[[BIT]]
// CHECK:       scf.if
// CHECK:       "tile.broadcast"(%[[TILE]])
// CHECK:       arith.select
// CHECK-NOT:   "tile.mask"
func.func @visible_tiles(%x: !data, %fill: f32, %lower: i32, %upper: i32, %limit: i32) {
  %c1 = arith.constant 1 : i32
  "tile.work"() ({
  ^bb0(%batch: i32, %head: i32, %block: i32):
    %r = scf.for %i = %lower to %upper step %c1 iter_args(%old = %x) -> (!data) : i32 {
      %first = "tile.broadcast"(%i) : (i32) -> !keys
      %iota = "tile.iota"() : () -> !keys
      %key = arith.addi %first, %iota overflow<nsw> : !keys
      %end = "tile.broadcast"(%limit) : (i32) -> !keys
      %keep = arith.cmpi slt, %key, %end : !keys
      %new = "tile.mask"(%old, %keep, %fill) : (!data, !keep, f32) -> !data
      scf.yield %new : !data
    } {tile.stream = {rows = 64, masked = true}}
    gpu.yield %r : !data
  }) {head_blocks = 4, tokens = 64, streamed_bytes = 256} : () -> ()
  return
}

// Bounds have served their purpose.
// CHECK-LABEL: @bounds_go
// CHECK-NEXT:  return %arg0
func.func @bounds_go(%x: !keys, %low: i32, %high: i32) -> !keys {
  %y = "tile.bounded"(%x, %low, %high) : (!keys, i32, i32) -> !keys
  return %y : !keys
}
