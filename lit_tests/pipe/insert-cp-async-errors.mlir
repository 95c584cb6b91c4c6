// RUN: not attnc-opt %s --insert-cp-async 2>&1 | FileCheck %s

!slot = memref<64x64xf16, {channel = "ring", space = "smem"}>

// CHECK:       error: cp.async cannot copy to another CTA
// CHECK-NEXT:  help: use TMA, or one CTA
module attributes {attn.schedule = {copies = "cp_async"}} {
  func.func @multicast(%batch: i32, %head: i32, %token: i32, %count: i32, %column: i32) {
    %slot = "pipe.acquire"() : () -> !slot
    "pipe.fill"(%slot, %batch, %head, %token, %count, %column) {array = "x", depth = 64, multicast = true} : (!slot, i32, i32, i32, i32, i32) -> ()
    "pipe.commit"(%slot) : (!slot) -> ()
    return
  }
}
