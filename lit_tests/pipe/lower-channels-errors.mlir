// RUN: not attnc-opt %s --lower-channels 2>&1 | FileCheck %s

!slot = memref<64x64xf16, {channel = "ring", space = "smem"}>
!left = memref<128x64xf16, {channel = "left", space = "smem"}>
!into = memref<128x128xf32, {channel = "sums", space = "tmem"}>
!valid = tensor<64x1xi1>

// CHECK:       error: cp.async cannot tell a CTA pair that ring is full
// CHECK-NEXT:  help: use TMA
func.func @pair(%a: !left, %sum: !into, %adds: i1, %column: i32, %valid: !valid) attributes {cluster = 2} {
  "pipe.channel"() {name = "ring", space = "smem", depth = 1} : () -> ()
  "pipe.role"() ({
    %b = "pipe.acquire"() : () -> !slot
    "pipe.gather"(%b, %column, %valid) {array = "x", depth = 64} : (!slot, i32, !valid) -> ()
    "pipe.commit"(%b) : (!slot) -> ()
    gpu.yield
  }) {name = "loader", first_warp = 0, warps = 1} : () -> ()
  "pipe.role"() ({
    %b = "pipe.wait"() : () -> !slot
    "pipe.tcgen05_mma"(%a, %b, %sum, %adds) {ctas = 2, shape = [256, 128, 16]} : (!left, !slot, !into, i1) -> ()
    "pipe.release"(%b) : (!slot) -> ()
    gpu.yield
  }) {name = "mma", first_warp = 1, warps = 1} : () -> ()
  return
}
