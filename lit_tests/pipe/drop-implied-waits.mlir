// RUN: attnc-opt %s --drop-implied-waits | FileCheck %s

!ask = memref<128x32xf32, {channel = "ask", space = "tmem"}>
!answer = memref<128x32xf32, {channel = "answer", space = "tmem"}>
!note = memref<1x1xi32, {channel = "answer", space = "smem"}>

// The answer follows the release of the question, and the next question follows the answer.
// CHECK-LABEL: @round_trip
// CHECK-NEXT:  name = "ask", self_timed = true
// CHECK-NEXT:  name = "answer", self_timed = true
func.func @round_trip(%n: i32) {
  "pipe.channel"() {name = "ask", space = "tmem", depth = 1} : () -> ()
  "pipe.channel"() {name = "answer", space = "tmem", depth = 1} : () -> ()
  %c0 = arith.constant 0 : i32
  %c1 = arith.constant 1 : i32
  "pipe.role"() ({
    scf.for %i = %c0 to %n step %c1 : i32 {
      %ask = "pipe.acquire"() : () -> !ask
      "pipe.commit"(%ask) : (!ask) -> ()
      %answer = "pipe.wait"() : () -> !answer
      "pipe.release"(%answer) : (!answer) -> ()
    }
    gpu.yield
  }) {name = "client", first_warp = 0, warps = 4} : () -> ()
  "pipe.role"() ({
    scf.for %i = %c0 to %n step %c1 : i32 {
      %ask = "pipe.wait"() : () -> !ask
      "pipe.release"(%ask) : (!ask) -> ()
      %answer = "pipe.acquire"() : () -> !answer
      "pipe.commit"(%answer) : (!answer) -> ()
    }
    gpu.yield
  }) {name = "server", first_warp = 4, warps = 4} : () -> ()
  return
}

// An answer through shared memory does not order tensor memory, but is ordered by it.
// CHECK-LABEL: @answer_in_smem
// CHECK-NEXT:  name = "ask", space
// CHECK-NEXT:  name = "answer", self_timed = true
func.func @answer_in_smem(%n: i32) {
  "pipe.channel"() {name = "ask", space = "tmem", depth = 1} : () -> ()
  "pipe.channel"() {name = "answer", space = "smem", depth = 1} : () -> ()
  %c0 = arith.constant 0 : i32
  %c1 = arith.constant 1 : i32
  "pipe.role"() ({
    scf.for %i = %c0 to %n step %c1 : i32 {
      %ask = "pipe.acquire"() : () -> !ask
      "pipe.commit"(%ask) : (!ask) -> ()
      %answer = "pipe.wait"() : () -> !note
      "pipe.release"(%answer) : (!note) -> ()
    }
    gpu.yield
  }) {name = "client", first_warp = 0, warps = 4} : () -> ()
  "pipe.role"() ({
    scf.for %i = %c0 to %n step %c1 : i32 {
      %ask = "pipe.wait"() : () -> !ask
      "pipe.release"(%ask) : (!ask) -> ()
      %answer = "pipe.acquire"() : () -> !note
      "pipe.commit"(%answer) : (!note) -> ()
    }
    gpu.yield
  }) {name = "server", first_warp = 4, warps = 4} : () -> ()
  return
}

// The server answers before it releases, so the client must still wait for the slot.
// CHECK-LABEL: @late_release
// CHECK-NEXT:  name = "ask", space
func.func @late_release(%n: i32) {
  "pipe.channel"() {name = "ask", space = "tmem", depth = 1} : () -> ()
  "pipe.channel"() {name = "answer", space = "tmem", depth = 1} : () -> ()
  %c0 = arith.constant 0 : i32
  %c1 = arith.constant 1 : i32
  "pipe.role"() ({
    scf.for %i = %c0 to %n step %c1 : i32 {
      %ask = "pipe.acquire"() : () -> !ask
      "pipe.commit"(%ask) : (!ask) -> ()
      %answer = "pipe.wait"() : () -> !answer
      "pipe.release"(%answer) : (!answer) -> ()
    }
    gpu.yield
  }) {name = "client", first_warp = 0, warps = 4} : () -> ()
  "pipe.role"() ({
    scf.for %i = %c0 to %n step %c1 : i32 {
      %ask = "pipe.wait"() : () -> !ask
      %answer = "pipe.acquire"() : () -> !answer
      "pipe.commit"(%answer) : (!answer) -> ()
      "pipe.release"(%ask) : (!ask) -> ()
    }
    gpu.yield
  }) {name = "server", first_warp = 4, warps = 4} : () -> ()
  return
}

// The release is late in one branch, which is enough to keep the wait.
// CHECK-LABEL: @late_in_else
// CHECK-NEXT:  name = "ask", space
func.func @late_in_else(%n: i32, %m: i32) {
  "pipe.channel"() {name = "ask", space = "tmem", depth = 1} : () -> ()
  "pipe.channel"() {name = "answer", space = "tmem", depth = 1} : () -> ()
  %c0 = arith.constant 0 : i32
  %c1 = arith.constant 1 : i32
  "pipe.role"() ({
    scf.for %i = %c0 to %n step %c1 : i32 {
      %ask = "pipe.acquire"() : () -> !ask
      "pipe.commit"(%ask) : (!ask) -> ()
      %answer = "pipe.wait"() : () -> !answer
      "pipe.release"(%answer) : (!answer) -> ()
    }
    gpu.yield
  }) {name = "client", first_warp = 0, warps = 4} : () -> ()
  "pipe.role"() ({
    scf.for %i = %c0 to %n step %c1 : i32 {
      %c = arith.cmpi slt, %i, %m : i32
      scf.if %c {
        %ask = "pipe.wait"() : () -> !ask
        "pipe.release"(%ask) : (!ask) -> ()
        %answer = "pipe.acquire"() : () -> !answer
        "pipe.commit"(%answer) : (!answer) -> ()
      } else {
        %ask = "pipe.wait"() : () -> !ask
        %answer = "pipe.acquire"() : () -> !answer
        "pipe.commit"(%answer) : (!answer) -> ()
        "pipe.release"(%ask) : (!ask) -> ()
      }
    }
    gpu.yield
  }) {name = "server", first_warp = 4, warps = 4} : () -> ()
  return
}

// Both roles compute the same condition, so they skip the same round trips.
// CHECK-LABEL: @one_condition
// CHECK-NEXT:  name = "ask", self_timed = true
func.func @one_condition(%n: i32, %m: i32) {
  "pipe.channel"() {name = "ask", space = "tmem", depth = 1} : () -> ()
  "pipe.channel"() {name = "answer", space = "tmem", depth = 1} : () -> ()
  %c0 = arith.constant 0 : i32
  %c1 = arith.constant 1 : i32
  "pipe.role"() ({
    scf.for %i = %c0 to %n step %c1 : i32 {
      %c = arith.cmpi slt, %i, %m : i32
      scf.if %c {
        %ask = "pipe.acquire"() : () -> !ask
        "pipe.commit"(%ask) : (!ask) -> ()
        %answer = "pipe.wait"() : () -> !answer
        "pipe.release"(%answer) : (!answer) -> ()
      }
    }
    gpu.yield
  }) {name = "client", first_warp = 0, warps = 4} : () -> ()
  "pipe.role"() ({
    scf.for %i = %c0 to %n step %c1 : i32 {
      %c = arith.cmpi slt, %i, %m : i32
      scf.if %c {
        %ask = "pipe.wait"() : () -> !ask
        "pipe.release"(%ask) : (!ask) -> ()
        %answer = "pipe.acquire"() : () -> !answer
        "pipe.commit"(%answer) : (!answer) -> ()
      }
    }
    gpu.yield
  }) {name = "server", first_warp = 4, warps = 4} : () -> ()
  return
}
