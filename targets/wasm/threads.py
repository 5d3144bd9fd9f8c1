"""A pool of Web Workers that stay inside the module. Each has a slot in memory: its state, and then its job."""

from __future__ import annotations

SLOT_BYTES = 128
_IDLE, _ASLEEP, _POSTED, _RUNNING = range(4)
# About 0.3 ms, since there is no clock to ask.
_SPINS = 500_000

# A page's main thread may not sleep, so it spins. It takes a job back from a worker that has not begun it, and so
# never depends on one that is slow to start, or that could not.
POOL = f"""
define internal void @service.share(ptr %pool, ptr %job, i32 %workers) #0 {{
start:
  br label %post
post:
  %helper = phi i32 [1, %start], [%next, %posted]
  %slot = getelementptr [{SLOT_BYTES} x i8], ptr %pool, i32 %helper
  %job.place = getelementptr i32, ptr %slot, i32 1
  store ptr %job, ptr %job.place
  %state = atomicrmw xchg ptr %slot, i32 {_POSTED} seq_cst
  %is_asleep = icmp eq i32 %state, {_ASLEEP}
  br i1 %is_asleep, label %wake, label %posted
wake:
  call i32 @llvm.wasm.memory.atomic.notify(ptr %slot, i32 1)
  br label %posted
posted:
  %next = add i32 %helper, 1
  %has_more = icmp ult i32 %next, %workers
  br i1 %has_more, label %post, label %work
work:
  call void @service.work(ptr %job, i32 0)
  br label %join
join:
  %other = phi i32 [1, %work], [%following, %joined]
  %its_slot = getelementptr [{SLOT_BYTES} x i8], ptr %pool, i32 %other
  cmpxchg ptr %its_slot, i32 {_POSTED}, i32 {_IDLE} seq_cst seq_cst
  br label %await
await:
  %its_state = load atomic i32, ptr %its_slot seq_cst, align 4
  %is_running = icmp eq i32 %its_state, {_RUNNING}
  br i1 %is_running, label %await, label %joined
joined:
  %following = add i32 %other, 1
  %has_others = icmp ult i32 %following, %workers
  br i1 %has_others, label %join, label %done
done:
  ret void
}}

define internal void @await_post(ptr %slot) #0 {{
start:
  br label %spin
spin:
  %spins = phi i32 [0, %start], [%more, %count]
  %state = load atomic i32, ptr %slot seq_cst, align 4
  %is_posted = icmp eq i32 %state, {_POSTED}
  br i1 %is_posted, label %done, label %count
count:
  %more = add i32 %spins, 1
  %is_patient = icmp ult i32 %more, {_SPINS}
  br i1 %is_patient, label %spin, label %sleep
sleep:
  cmpxchg ptr %slot, i32 {_IDLE}, i32 {_ASLEEP} seq_cst seq_cst
  call i32 @llvm.wasm.memory.atomic.wait32(ptr %slot, i32 {_ASLEEP}, i64 -1)
  br label %done
done:
  ret void
}}

define dso_local void @serve(ptr %pool, i32 %worker) #0 "wasm-export-name"="serve" {{
  %slot = getelementptr [{SLOT_BYTES} x i8], ptr %pool, i32 %worker
  %job.place = getelementptr i32, ptr %slot, i32 1
  br label %await
await:
  call void @await_post(ptr %slot)
  %swap = cmpxchg ptr %slot, i32 {_POSTED}, i32 {_RUNNING} seq_cst seq_cst
  %is_mine = extractvalue {{i32, i1}} %swap, 1
  br i1 %is_mine, label %work, label %await
work:
  %job = load ptr, ptr %job.place
  call void @service.work(ptr %job, i32 %worker)
  store atomic i32 {_IDLE}, ptr %slot seq_cst, align 4
  br label %await
}}
"""
