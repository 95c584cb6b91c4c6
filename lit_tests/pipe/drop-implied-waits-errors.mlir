// RUN: not attnc-opt %s --split-input-file --drop-implied-waits 2>&1 | FileCheck %s

!a = memref<1x1xi32, {channel = "a", space = "smem"}>
!b = memref<1x1xi32, {channel = "b", space = "smem"}>

// CHECK:       error: the schedule deadlocks
// CHECK-NEXT:  left waits for a full slot of b
// CHECK-NEXT:  right waits for a full slot of a
// CHECK-NEXT:  help: deepen one of those rings, or change the order of the steps
func.func @both_wait_first() {
  "pipe.channel"() {name = "a", space = "smem", depth = 1} : () -> ()
  "pipe.channel"() {name = "b", space = "smem", depth = 1} : () -> ()
  "pipe.role"() ({
    %b = "pipe.wait"() : () -> !b
    "pipe.release"(%b) : (!b) -> ()
    %a = "pipe.acquire"() : () -> !a
    "pipe.commit"(%a) : (!a) -> ()
    gpu.yield
  }) {name = "left", first_warp = 0, warps = 1} : () -> ()
  "pipe.role"() ({
    %a = "pipe.wait"() : () -> !a
    "pipe.release"(%a) : (!a) -> ()
    %b = "pipe.acquire"() : () -> !b
    "pipe.commit"(%b) : (!b) -> ()
    gpu.yield
  }) {name = "right", first_warp = 1, warps = 1} : () -> ()
  return
}

// -----

!a = memref<1x1xi32, {channel = "a", space = "smem"}>

// CHECK:       error: the schedule deadlocks
// CHECK-NEXT:  maker waits for a free slot of a
// CHECK-NEXT:  user waits for a full slot of a
func.func @holds_more_than_the_ring() {
  "pipe.channel"() {name = "a", space = "smem", depth = 1} : () -> ()
  "pipe.role"() ({
    %first = "pipe.acquire"() : () -> !a
    "pipe.commit"(%first) : (!a) -> ()
    %second = "pipe.acquire"() : () -> !a
    "pipe.commit"(%second) : (!a) -> ()
    gpu.yield
  }) {name = "maker", first_warp = 0, warps = 1} : () -> ()
  "pipe.role"() ({
    %first = "pipe.wait"() : () -> !a
    %second = "pipe.wait"() : () -> !a
    "pipe.release"(%second) : (!a) -> ()
    "pipe.release"(%first) : (!a) -> ()
    gpu.yield
  }) {name = "user", first_warp = 1, warps = 1} : () -> ()
  return
}

// -----

!a = memref<1x1xi32, {channel = "a", space = "smem"}>

// CHECK:       error: deadlock: user waits for a slot of a that never comes
func.func @one_wait_too_many() {
  "pipe.channel"() {name = "a", space = "smem", depth = 2} : () -> ()
  "pipe.role"() ({
    %only = "pipe.acquire"() : () -> !a
    "pipe.commit"(%only) : (!a) -> ()
    gpu.yield
  }) {name = "maker", first_warp = 0, warps = 1} : () -> ()
  "pipe.role"() ({
    %first = "pipe.wait"() : () -> !a
    "pipe.release"(%first) : (!a) -> ()
    %second = "pipe.wait"() : () -> !a
    "pipe.release"(%second) : (!a) -> ()
    gpu.yield
  }) {name = "user", first_warp = 1, warps = 1} : () -> ()
  return
}

// -----

!a = memref<1x1xi32, {channel = "a", space = "smem"}>

// CHECK:       error: in the shared ring a, maker puts x where user expects y
// CHECK-NEXT:  help: give the steps the same order and lag in both roles, or rings of their own
func.func @other_order() {
  "pipe.channel"() {name = "a", space = "smem", depth = 2} : () -> ()
  "pipe.role"() ({
    %x = "pipe.acquire"() {item = "x"} : () -> !a
    "pipe.commit"(%x) : (!a) -> ()
    %y = "pipe.acquire"() {item = "y"} : () -> !a
    "pipe.commit"(%y) : (!a) -> ()
    gpu.yield
  }) {name = "maker", first_warp = 0, warps = 1} : () -> ()
  "pipe.role"() ({
    %y = "pipe.wait"() {item = "y"} : () -> !a
    "pipe.release"(%y) : (!a) -> ()
    %x = "pipe.wait"() {item = "x"} : () -> !a
    "pipe.release"(%x) : (!a) -> ()
    gpu.yield
  }) {name = "user", first_warp = 1, warps = 1} : () -> ()
  return
}

// -----

!a = memref<1x1xi32, {channel = "a", space = "smem"}>

// CHECK:       error: deadlock: unlucky waits for a slot of a that never comes
// CHECK-NEXT:  help: hand over the same slots in both branches, or branch on one condition in every role
func.func @waits_in_else(%c: i1) {
  "pipe.channel"() {name = "a", space = "smem", depth = 1} : () -> ()
  "pipe.role"() ({
    scf.if %c {
    } else {
      %a = "pipe.wait"() : () -> !a
      "pipe.release"(%a) : (!a) -> ()
    }
    gpu.yield
  }) {name = "unlucky", first_warp = 0, warps = 1} : () -> ()
  return
}

// -----

!a = memref<1x1xi32, {channel = "a", space = "smem"}>

// CHECK:       error: deadlock: hopeful waits for a slot of a that never comes
func.func @other_conditions(%c: i1, %d: i1) {
  "pipe.channel"() {name = "a", space = "smem", depth = 1} : () -> ()
  "pipe.role"() ({
    scf.if %c {
      %a = "pipe.acquire"() : () -> !a
      "pipe.commit"(%a) : (!a) -> ()
    }
    gpu.yield
  }) {name = "maker", first_warp = 0, warps = 1} : () -> ()
  "pipe.role"() ({
    scf.if %d {
      %a = "pipe.wait"() : () -> !a
      "pipe.release"(%a) : (!a) -> ()
    }
    gpu.yield
  }) {name = "hopeful", first_warp = 1, warps = 1} : () -> ()
  return
}

// -----

!a = memref<1x1xi32, {channel = "a", space = "smem"}>

// A reader that skips its slots never frees them.
// CHECK:       error: deadlock: ignored waits for a slot of a that never comes
func.func @reader_skips(%c: i1, %n: i32) {
  "pipe.channel"() {name = "a", space = "smem", depth = 2} : () -> ()
  %c0 = arith.constant 0 : i32
  %c1 = arith.constant 1 : i32
  "pipe.role"() ({
    scf.for %i = %c0 to %n step %c1 : i32 {
      %a = "pipe.acquire"() : () -> !a
      "pipe.commit"(%a) : (!a) -> ()
    }
    gpu.yield
  }) {name = "ignored", first_warp = 0, warps = 1} : () -> ()
  "pipe.role"() ({
    scf.for %i = %c0 to %n step %c1 : i32 {
      scf.if %c {
        %a = "pipe.wait"() : () -> !a
        "pipe.release"(%a) : (!a) -> ()
      }
    }
    gpu.yield
  }) {name = "user", first_warp = 1, warps = 1} : () -> ()
  return
}

// -----

!a = memref<1x1xi32, {channel = "a", space = "smem"}>

// Either branch is right if it is always taken. The fault needs a condition that changes.
// CHECK:       error: in the shared ring a, maker puts x where user expects y
func.func @changes_in_the_loop(%n: i32, %m: i32) {
  "pipe.channel"() {name = "a", space = "smem", depth = 2} : () -> ()
  %c0 = arith.constant 0 : i32
  %c1 = arith.constant 1 : i32
  "pipe.role"() ({
    scf.for %i = %c0 to %n step %c1 : i32 {
      %c = arith.cmpi slt, %i, %m : i32
      scf.if %c {
        %x = "pipe.acquire"() {item = "x"} : () -> !a
        "pipe.commit"(%x) : (!a) -> ()
      }
    }
    scf.for %i = %c0 to %n step %c1 : i32 {
      %c = arith.cmpi slt, %i, %m : i32
      scf.if %c {
      } else {
        %y = "pipe.acquire"() {item = "y"} : () -> !a
        "pipe.commit"(%y) : (!a) -> ()
      }
    }
    gpu.yield
  }) {name = "maker", first_warp = 0, warps = 1} : () -> ()
  "pipe.role"() ({
    scf.for %i = %c0 to %n step %c1 : i32 {
      %c = arith.cmpi slt, %i, %m : i32
      scf.if %c {
        %x = "pipe.wait"() {item = "x"} : () -> !a
        "pipe.release"(%x) : (!a) -> ()
      } else {
        %y = "pipe.wait"() {item = "y"} : () -> !a
        "pipe.release"(%y) : (!a) -> ()
      }
    }
    gpu.yield
  }) {name = "user", first_warp = 1, warps = 1} : () -> ()
  return
}
