"""The simulator's two inner loops, over tables that it has checked and put in memory above the tiles."""

LOOPS = """
(module
  (import "env" "memory" (memory 1))
  (import "env" "kernel" (func $kernel (param i32)))

  ;; A row is a call's addresses and arguments.
  (func (export "call") (param $row i32) (param $end i32) (param $size i32)
    (loop $next
      (call $kernel (local.get $row))
      (local.set $row (i32.add (local.get $row) (local.get $size)))
      (br_if $next (i32.lt_u (local.get $row) (local.get $end)))))

  ;; A row is a destination, a source, the source's step for each iteration, and a size.
  (func (export "move") (param $row i32) (param $end i32) (param $iteration i32)
    (local $to i32) (local $from i32) (local $size i32)
    (loop $next
      (local.set $to (i32.load (local.get $row)))
      (local.set $from
        (i32.add
          (i32.load offset=4 (local.get $row))
          (i32.mul (i32.load offset=8 (local.get $row)) (local.get $iteration))))
      (local.set $size (i32.load offset=12 (local.get $row)))
      ;; Most transfers are one row of a panel, for which memory.copy's call to the host is too slow.
      (if (i32.eq (local.get $size) (i32.const 32))
        (then
          (v128.store (local.get $to) (v128.load (local.get $from)))
          (v128.store offset=16 (local.get $to) (v128.load offset=16 (local.get $from))))
        (else (memory.copy (local.get $to) (local.get $from) (local.get $size))))
      (local.set $row (i32.add (local.get $row) (i32.const 16)))
      (br_if $next (i32.lt_u (local.get $row) (local.get $end))))))
"""
