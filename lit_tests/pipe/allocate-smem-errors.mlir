// RUN: not attnc-opt %s --split-input-file --allocate-smem 2>&1 | FileCheck %s

!a = memref<128x128xf16, {channel = "a", space = "smem"}>
!b = memref<128x64xf16, {channel = "b", space = "smem"}>

// CHECK:       error: SMEM needs 278688 bytes; sm_90a has 232448
// CHECK-NEXT:  live together: a (7 x 32768), b (3 x 16384)
// CHECK-NEXT:  help: a with 5 slots would fit
module attributes {attn.target = {name = "sm_90a", smem_bytes = 232448}} {
  func.func @too_deep() {
    "pipe.channel"() {name = "b", space = "smem", depth = 3} : () -> ()
    "pipe.channel"() {name = "a", space = "smem", depth = 7} : () -> ()
    %a = "pipe.acquire"() : () -> !a
    %b = "pipe.acquire"() : () -> !b
    return
  }
}

// -----

!huge = memref<256x512xf16, {channel = "a", space = "smem"}>

// CHECK:       error: SMEM needs 262160 bytes; sm_90a has 232448
// CHECK-NEXT:  live together: a (1 x 262144)
// CHECK-NEXT:  help: free 29712 bytes with smaller tiles or shallower rings
module attributes {attn.target = {name = "sm_90a", smem_bytes = 232448}} {
  func.func @too_large() {
    "pipe.channel"() {name = "a", space = "smem", depth = 1} : () -> ()
    %a = "pipe.acquire"() : () -> !huge
    return
  }
}
