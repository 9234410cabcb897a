; The native engine: it runs a table of calls, and shares the large ones among threads.
;
; A row calls function(args, begin, end, stop) over `tiles`. With one chunk the caller does it alone,
; and continues at row `target` if the function returns true; that is how loops and branches work.
; Otherwise the chunks are put up for claiming. The caller claims from the front and the first
; worker from the back, so each tends to keep its part of the data from kernel to kernel. Nobody
; waits for a thread that has claimed nothing, which keeps a shared machine moving.
;
; Once another thread has set the flag at a row's `stop`, the table ends before that row, and a long
; kernel returns early. The rows of a commit have a flag that nobody sets, so it is never cut short.
;
; Arm reorders plain loads and stores, so threads hand data over at two points only. Publishing the
; chunks releases the row and all earlier results, and a claim acquires them. Counting a finished
; chunk releases its results, and the caller's wait acquires them.
;
; $$pause and the two $$flush lines are filled in for the processor by engine.py.

%Row = type { ptr, ptr, i64, i64, i64, ptr }  ; function, args, tiles, chunks, target, stop
%Line = type [8 x i64]                        ; a cache line

; A pool is an array of lines:
;   0     the unclaimed chunks (first << 32 | end), the row, the number of workers, "quit"
;   1     the number of finished chunks
;   2     "stop", and how many stoppable runs have begun and ended, and a flag that stays 0
;   3...  for each worker: "asleep", and the lock on which it sleeps

declare i32 @PyThread_acquire_lock(ptr, i32)
declare void @PyThread_release_lock(ptr)
declare i32 @nbflow_yield()
declare void @llvm.memcpy.p0.p0.i64(ptr, ptr, i64, i1)

define void @run(ptr %table, i64 %rows, ptr %pool) nounwind {
entry:
  $flush_on
  br label %next
next:
  %at = phi i64 [0, %entry], [%following, %shared], [%chosen, %alone]
  %more = icmp ult i64 %at, %rows
  br i1 %more, label %look, label %done
look:
  %row = getelementptr %Row, ptr %table, i64 %at
  %stop_field = getelementptr %Row, ptr %row, i32 0, i32 5
  %stop_at = load ptr, ptr %stop_field
  %stop = load atomic i64, ptr %stop_at monotonic, align 8
  %wanted = icmp eq i64 %stop, 0
  br i1 %wanted, label %fetch, label %done
fetch:
  %following = add i64 %at, 1
  %chunks_at = getelementptr %Row, ptr %row, i32 0, i32 3
  %chunks = load i64, ptr %chunks_at
  %single = icmp eq i64 %chunks, 1
  br i1 %single, label %alone, label %shared
alone:
  %fields = load %Row, ptr %row
  %function = extractvalue %Row %fields, 0
  %args = extractvalue %Row %fields, 1
  %tiles = extractvalue %Row %fields, 2
  %target = extractvalue %Row %fields, 4
  %jump = call i1 %function(ptr %args, i64 0, i64 %tiles, ptr %stop_at)
  %chosen = select i1 %jump, i64 %target, i64 %following
  br label %next
shared:
  call void @share(ptr %pool, ptr %row, i64 %chunks)
  br label %next
done:
  $flush_off
  ret void
}

define internal void @run_chunk(ptr %row, i64 %chunk) nounwind {
  %fields = load %Row, ptr %row
  %function = extractvalue %Row %fields, 0
  %args = extractvalue %Row %fields, 1
  %tiles = extractvalue %Row %fields, 2
  %chunks = extractvalue %Row %fields, 3
  %before = mul i64 %tiles, %chunk
  %through = add i64 %before, %tiles
  %begin = udiv i64 %before, %chunks
  %end = udiv i64 %through, %chunks
  %stop_at = extractvalue %Row %fields, 5
  call i1 %function(ptr %args, i64 %begin, i64 %end, ptr %stop_at)
  ret void
}

define internal void @share(ptr %pool, ptr %row, i64 %chunks) nounwind {
entry:
  %row_at = getelementptr i64, ptr %pool, i64 1
  %finished_at = getelementptr %Line, ptr %pool, i64 1
  store ptr %row, ptr %row_at
  store i64 0, ptr %finished_at
  store atomic i64 %chunks, ptr %pool seq_cst, align 8
  call void @wake(ptr %pool)
  br label %work
work:
  %worked = call i1 @claim(ptr %pool, i1 false)
  br i1 %worked, label %work, label %wait
wait:
  %spins = phi i64 [0, %work], [%spun, %spin]
  %finished = load atomic i64, ptr %finished_at acquire, align 8
  %all = icmp eq i64 %finished, %chunks
  br i1 %all, label %done, label %spin
spin:
  %spun = call i64 @relax(i64 %spins)
  br label %wait
done:
  ret void
}

; Claim one chunk and run it. Returns false if there was none.
define internal i1 @claim(ptr %pool, i1 %from_back) nounwind {
entry:
  br label %look
look:
  %range = load atomic i64, ptr %pool monotonic, align 8
  %first = lshr i64 %range, 32
  %end = and i64 %range, 4294967295
  %some = icmp ult i64 %first, %end
  br i1 %some, label %try, label %none
try:
  %change = select i1 %from_back, i64 -1, i64 4294967296
  %narrowed = add i64 %range, %change
  %swap = cmpxchg ptr %pool, i64 %range, i64 %narrowed acquire monotonic
  %won = extractvalue { i64, i1 } %swap, 1
  br i1 %won, label %mine, label %look
mine:
  %last = sub i64 %end, 1
  %chunk = select i1 %from_back, i64 %last, i64 %first
  %row_at = getelementptr i64, ptr %pool, i64 1
  %row = load ptr, ptr %row_at
  call void @run_chunk(ptr %row, i64 %chunk)
  %finished_at = getelementptr %Line, ptr %pool, i64 1
  atomicrmw add ptr %finished_at, i64 1 release
  ret i1 true
none:
  ret i1 false
}

; One iteration of a spin. Every 128th offers the core to another process.
define internal i64 @relax(i64 %spins) nounwind {
entry:
  %spun = add i64 %spins, 1
  %phase = and i64 %spun, 127
  %offer = icmp eq i64 %phase, 0
  call void asm sideeffect "$pause", ""()
  br i1 %offer, label %yield, label %done
yield:
  call i32 @nbflow_yield()
  br label %done
done:
  ret i64 %spun
}

define internal void @wake(ptr %pool) nounwind {
entry:
  %workers_at = getelementptr i64, ptr %pool, i64 2
  %workers = load i64, ptr %workers_at
  %lines = add i64 %workers, 3
  br label %next
next:
  %line = phi i64 [3, %entry], [%following, %look], [%following, %release]
  %more = icmp ult i64 %line, %lines
  br i1 %more, label %look, label %done
look:
  %following = add i64 %line, 1
  %asleep_at = getelementptr %Line, ptr %pool, i64 %line
  %swap = cmpxchg ptr %asleep_at, i64 1, i64 0 seq_cst seq_cst
  %asleep = extractvalue { i64, i1 } %swap, 1
  br i1 %asleep, label %release, label %next
release:
  %lock_at = getelementptr i64, ptr %asleep_at, i64 1
  %lock = load ptr, ptr %lock_at
  call void @PyThread_release_lock(ptr %lock)
  br label %next
done:
  ret void
}

; Stop the run that is under way, if there is one, and wait for it to end.
define void @halt(ptr %pool) nounwind {
entry:
  %stop_at = getelementptr %Line, ptr %pool, i64 2
  %begun_at = getelementptr i64, ptr %stop_at, i64 1
  %ended_at = getelementptr i64, ptr %stop_at, i64 2
  %begun = load i64, ptr %begun_at
  store atomic i64 1, ptr %stop_at monotonic, align 8
  br label %wait
wait:
  %spins = phi i64 [0, %entry], [%spun, %wait]
  %spun = call i64 @relax(i64 %spins)
  %ended = load atomic i64, ptr %ended_at acquire, align 8
  %over = icmp eq i64 %ended, %begun
  br i1 %over, label %done, label %wait
done:
  store atomic i64 0, ptr %stop_at monotonic, align 8
  ret void
}

define void @quit(ptr %pool) nounwind {
  %quit_at = getelementptr i64, ptr %pool, i64 3
  store atomic i64 1, ptr %quit_at seq_cst, align 8
  call void @wake(ptr %pool)
  ret void
}

; A worker's life: claim chunks, spin for about 100 us when there are none, and then sleep.
; It says that it is asleep before its last look for chunks and for "quit", and they are stored
; before `wake` looks at it. So one of the two sides always sees the other.
define void @serve(ptr %pool, i64 %line) nounwind {
entry:
  $flush_on
  %from_back = icmp eq i64 %line, 3
  %asleep_at = getelementptr %Line, ptr %pool, i64 %line
  %lock_at = getelementptr i64, ptr %asleep_at, i64 1
  %quit_at = getelementptr i64, ptr %pool, i64 3
  br label %work
work:
  %spins = phi i64 [0, %entry], [0, %work], [%spun, %spin], [0, %sleep]
  %worked = call i1 @claim(ptr %pool, i1 %from_back)
  br i1 %worked, label %work, label %spin
spin:
  %spun = call i64 @relax(i64 %spins)
  %patient = icmp ult i64 %spun, 2000
  br i1 %patient, label %work, label %doze
doze:
  store atomic i64 1, ptr %asleep_at seq_cst, align 8
  %quit = load atomic i64, ptr %quit_at seq_cst, align 8
  %stay = icmp eq i64 %quit, 0
  br i1 %stay, label %last_look, label %done
last_look:
  %range = load atomic i64, ptr %pool seq_cst, align 8
  %first = lshr i64 %range, 32
  %end = and i64 %range, 4294967295
  %missed = icmp ult i64 %first, %end
  br i1 %missed, label %wake_up, label %sleep
wake_up:
  call void @wake(ptr %pool)
  br label %sleep
sleep:
  %lock = load ptr, ptr %lock_at
  call i32 @PyThread_acquire_lock(ptr %lock, i32 1)
  br label %work
done:
  ret void
}

; Functions for rows.

; args: (target, source, bytes) for each tile.
define i1 @copy(ptr %args, i64 %begin, i64 %end, ptr %stop) nounwind {
entry:
  br label %next
next:
  %tile = phi i64 [%begin, %entry], [%following, %next]
  %piece_at = getelementptr { ptr, ptr, i64 }, ptr %args, i64 %tile
  %piece = load { ptr, ptr, i64 }, ptr %piece_at
  %target = extractvalue { ptr, ptr, i64 } %piece, 0
  %source = extractvalue { ptr, ptr, i64 } %piece, 1
  %bytes = extractvalue { ptr, ptr, i64 } %piece, 2
  call void @llvm.memcpy.p0.p0.i64(ptr %target, ptr %source, i64 %bytes, i1 false)
  %following = add i64 %tile, 1
  %more = icmp ult i64 %following, %end
  br i1 %more, label %next, label %done
done:
  ret i1 false
}

; args: the address of a word, and how far from `args` it goes, among those of a row that follows.
define i1 @fill_in(ptr %args, i64 %begin, i64 %end, ptr %stop) nounwind {
  %both = load { ptr, i64 }, ptr %args
  %source = extractvalue { ptr, i64 } %both, 0
  %distance = extractvalue { ptr, i64 } %both, 1
  %word = load i64, ptr %source
  %target = getelementptr i64, ptr %args, i64 %distance
  store i64 %word, ptr %target
  ret i1 false
}

define i1 @always(ptr %args, i64 %begin, i64 %end, ptr %stop) nounwind {
  ret i1 true
}

; args: the address of a bool.
define i1 @if_false(ptr %args, i64 %begin, i64 %end, ptr %stop) nounwind {
  %flag_at = load ptr, ptr %args
  %flag = load i8, ptr %flag_at
  %jump = icmp eq i8 %flag, 0
  ret i1 %jump
}

; args: the address of a status.
define i1 @if_faulted(ptr %args, i64 %begin, i64 %end, ptr %stop) nounwind {
  %status = load ptr, ptr %args
  %token = load i64, ptr %status
  %jump = icmp ne i64 %token, 0
  ret i1 %jump
}

; args: the address of a count.
define i1 @if_zero(ptr %args, i64 %begin, i64 %end, ptr %stop) nounwind {
  %count_at = load ptr, ptr %args
  %count = load i64, ptr %count_at
  %jump = icmp eq i64 %count, 0
  ret i1 %jump
}

; args: a counter, which starts and ends at 0. Jumps until it has been called `end` times.
define i1 @again(ptr %args, i64 %begin, i64 %end, ptr %stop) nounwind {
  %count = load i64, ptr %args
  %counted = add i64 %count, 1
  %jump = icmp ult i64 %counted, %end
  %kept = select i1 %jump, i64 %counted, i64 0
  store i64 %kept, ptr %args
  ret i1 %jump
}

; args: a counter, and the address of a count that takes the place of `end`.
define i1 @again_until(ptr %args, i64 %begin, i64 %end, ptr %stop) nounwind {
  %field = getelementptr ptr, ptr %args, i64 1
  %count_at = load ptr, ptr %field
  %count = load i64, ptr %count_at
  %jump = tail call i1 @again(ptr %args, i64 %begin, i64 %count, ptr %stop)
  ret i1 %jump
}

; Called by a kernel whose check fails. The first report stands.
define void @nbflow_report(ptr %status, i64 %token, double %element) nounwind {
entry:
  %swap = cmpxchg ptr %status, i64 0, i64 %token seq_cst seq_cst
  %first = extractvalue { i64, i1 } %swap, 1
  br i1 %first, label %record, label %done
record:
  %element_at = getelementptr i64, ptr %status, i64 1
  store double %element, ptr %element_at
  br label %done
done:
  ret void
}
