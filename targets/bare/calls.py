"""What kernels cannot say, in LLVM's own language: taking typed arguments, calling through pointers, and atomics."""

from __future__ import annotations

from collections.abc import Sequence

from ...runtime.abi import CallField, Service
from .procedures import State
from .services import name_of

START = "model.start"
# Handing over less than this costs more than it saves.
_WORTHWHILE_CYCLES = 8000


def exported(
    name: str, types: Sequence[str], needed: Sequence[Service], leading: Sequence[str] = (), attributes: str = ""
) -> str:
    """A function that passes the `leading` pointers and its own arguments to START as words, and returns the status.

    The call and the table are on the stack, so that the object has no data to relocate.
    """
    lines = [f"%call = alloca [{max(State) + 1} x i64], align 8", f"%table = alloca [{max(needed) + 1} x ptr]"]
    for service in needed:
        lines.append(f"%{service.name} = getelementptr ptr, ptr %table, i32 {service.value}")
        lines.append(f"store ptr @{name_of(service)}, ptr %{service.name}")
    lines += [
        f"%table.place = getelementptr i64, ptr %call, i32 {CallField.TABLE.value}",
        "%table.word = ptrtoint ptr %table to i64",
        "store i64 %table.word, ptr %table.place",
    ]
    parameters = [(type, f"%given{number}") for number, type in enumerate(types)]
    arguments = [*(("ptr", pointer) for pointer in leading), *parameters]
    widen = {"ptr": "ptrtoint", "i32": "zext", "i64": "bitcast"}
    lines += [f"%word{n} = {widen[type]} {type} {value} to i64" for n, (type, value) in enumerate(arguments)]
    lines += [
        f"call i64 @{START}(ptr %call, {', '.join(f'i64 %word{n}' for n in range(len(arguments)))})",
        f"%status.place = getelementptr i64, ptr %call, i32 {CallField.STATUS.value}",
        "%status = load i32, ptr %status.place",
        "ret i32 %status",
    ]
    head = f"define dso_local i32 @{name}({', '.join(map(' '.join, parameters))}) #0 {attributes} {{"
    return "\n  ".join([head, *lines]) + "\n}\n"


# Of the threads that fail, only the first writes its message.
FAIL = f"""
define internal i64 @service.fail(ptr %call, i64 %status, i64 %text, i64 %a, i64 %b, i64 %c, i64 %d) #0 {{
  %place = getelementptr i64, ptr %call, i32 {CallField.STATUS.value}
  %narrow = trunc i64 %status to i32
  %swap = cmpxchg ptr %place, i32 0, i32 %narrow monotonic monotonic
  %is_first = extractvalue {{i32, i1}} %swap, 1
  br i1 %is_first, label %first, label %done
first:
  call i64 @service.message(ptr %call, i64 %text, i64 %a, i64 %b, i64 %c, i64 %d)
  br label %done
done:
  ret i64 0
}}
"""


def parallel_loop(size: str, pieces: int = 1) -> str:
    """The service that shares a loop out, if that is worth it, and else runs it in `pieces`. `size` is a `size_t`.

    It leaves `service.share` to be defined, which calls `service.work` on a job once for each of so many workers.
    Any one call finishes the job, since each takes shrinking bites until nothing is left.
    """
    return f"""
; The count, the smallest bite, the threads, the closure, the task and the call.
%loop = type {{i64, i64, i64, i64, ptr, ptr}}
; The next item comes first.
%job = type {{i64, %loop}}

define internal i64 @service.parallel(ptr %call, i64 %task, i64 %closure, i64 %count, i64 %cost) #0 {{
  %job = alloca %job, align 64
  %function = inttoptr i64 %task to ptr
  %threads.place = getelementptr i64, ptr %call, i32 {CallField.THREADS.value}
  %allowed = load i64, ptr %threads.place
  %can_share = icmp sgt i64 %allowed, 1
  br i1 %can_share, label %weigh, label %alone
weigh:
  %cycles = call i64 @llvm.smax.i64(i64 %cost, i64 1)
  %items = udiv i64 {_WORTHWHILE_CYCLES}, %cycles
  %grain = add i64 %items, 1
  %grains = sdiv i64 %count, %grain
  %threads = call i64 @llvm.smin.i64(i64 %grains, i64 %allowed)
  %is_worth_it = icmp sgt i64 %threads, 1
  br i1 %is_worth_it, label %share, label %alone
alone:
  %share_of_count = udiv i64 %count, {pieces}
  %piece = add i64 %share_of_count, 1
  br label %next
next:
  %begin = phi i64 [0, %alone], [%end, %next]
  %reach = add i64 %begin, %piece
  %end = call i64 @llvm.smin.i64(i64 %reach, i64 %count)
  call void %function(ptr %call, i64 %closure, i64 %begin, i64 %end, i64 0)
  %has_more = icmp slt i64 %end, %count
  br i1 %has_more, label %next, label %done
done:
  ret i64 0
share:
  %with1 = insertvalue %job zeroinitializer, i64 %count, 1, 0
  %with2 = insertvalue %job %with1, i64 %grain, 1, 1
  %with3 = insertvalue %job %with2, i64 %threads, 1, 2
  %with4 = insertvalue %job %with3, i64 %closure, 1, 3
  %with5 = insertvalue %job %with4, ptr %function, 1, 4
  %whole = insertvalue %job %with5, ptr %call, 1, 5
  store %job %whole, ptr %job
  %pool.place = getelementptr i64, ptr %call, i32 {State.POOL.value}
  %pool = load ptr, ptr %pool.place
  %workers = {"trunc" if size == "i32" else "bitcast"} i64 %threads to {size}
  call void @service.share(ptr %pool, ptr %job, {size} %workers)
  ret i64 0
}}

define internal void @service.work(ptr %job, {size} %worker) #0 {{
  %wide_worker = {"zext" if size == "i32" else "bitcast"} {size} %worker to i64
  %constants = getelementptr %job, ptr %job, i32 0, i32 1
  %loop = load %loop, ptr %constants
  %count = extractvalue %loop %loop, 0
  %grain = extractvalue %loop %loop, 1
  %threads = extractvalue %loop %loop, 2
  %closure = extractvalue %loop %loop, 3
  %function = extractvalue %loop %loop, 4
  %call = extractvalue %loop %loop, 5
  %parts = mul i64 %threads, 3
  br label %look
look:
  %begin = load atomic i64, ptr %job monotonic, align 8
  %left = sub i64 %count, %begin
  %is_done = icmp eq i64 %left, 0
  br i1 %is_done, label %done, label %claim
claim:
  %part = udiv i64 %left, %parts
  %wanted = call i64 @llvm.smax.i64(i64 %part, i64 %grain)
  %bite = call i64 @llvm.smin.i64(i64 %wanted, i64 %left)
  %end = add i64 %begin, %bite
  %swap = cmpxchg ptr %job, i64 %begin, i64 %end monotonic monotonic, align 8
  %is_mine = extractvalue {{i64, i1}} %swap, 1
  br i1 %is_mine, label %run, label %look
run:
  call void %function(ptr %call, i64 %closure, i64 %begin, i64 %end, i64 %wide_worker)
  br label %look
done:
  ret void
}}
"""


def callers_pool(size: str) -> str:
    """`service.share`, by the `pool` that the header declares."""
    return f"""
define internal void @service.share(ptr %pool, ptr %job, {size} %workers) #0 {{
  %fields = load {{{size}, ptr, ptr}}, ptr %pool
  %run = extractvalue {{{size}, ptr, ptr}} %fields, 1
  %context = extractvalue {{{size}, ptr, ptr}} %fields, 2
  call void %run(ptr %context, ptr @service.work, ptr %job, {size} %workers)
  ret void
}}
"""
