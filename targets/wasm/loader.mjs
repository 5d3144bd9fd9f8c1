const PAGE_BYTES = 65536;
const MOST_PAGES = 65536;
const ALIGNMENT = 64;
const MOST_THREADS = 64;
const MOST_DEFAULT_THREADS = 8;
const MOST_MS_FOR_A_WORKER = 2000;
// The words of a tensor's record.
const [KIND, DTYPE, , RANK, DIMS, DATA] = Array(6).keys();
const RECORD_WORDS = 8;
const TENSOR = 1;
// The words of a stream. The two after RUNS each have a half for even counts of runs and one for odd.
const [RUNS, LENGTH, , CAN_TRUNCATE, , BUFFERS] = Array(6).keys();
// A shared memory of up to MOST_PAGES, as a module's import states it.
const SHARED_LIMITS = [0x03, 0x00, 0x80, 0x80, 0x04];
// A module with one function, which uses f32x4.relaxed_madd.
const RELAXED_PROBE = [
  0, 97, 115, 109, 1, 0, 0, 0, 1, 6, 1, 96, 1, 123, 1, 123, 3, 2, 1, 0,
  10, 13, 1, 11, 0, 32, 0, 32, 0, 32, 0, 253, 133, 2, 11,
];

// Unlike an import, this is nothing that a bundler would try to resolve.
const builtin = (name) => globalThis.process?.getBuiltinModule?.(name);

export async function load({ threads, relaxed = true, weights = FILES.weights } = {}) {
  threads ??= Math.min(builtin("os")?.availableParallelism() ?? navigator.hardwareConcurrency ?? 1, MOST_DEFAULT_THREADS);
  if (!Number.isInteger(threads) || threads < 1 || threads > MOST_THREADS) {
    throw new Error(`threads must be a whole number from 1 to ${MOST_THREADS}, not ${threads}`);
  }
  if (!builtin("worker_threads") && !globalThis.crossOriginIsolated) threads = 1;
  relaxed &&= WebAssembly.validate(new Uint8Array(RELAXED_PROBE));

  const heap = new Heap(threads > 1);
  const stacks = heap.take(threads * LAYOUT.stackBytes);
  const places = {
    pool: heap.take(threads * LAYOUT.slotBytes),
    random: heap.take(16),
    message: heap.take(LAYOUT.messageBytes),
    weights: heap.take(LAYOUT.weightBytes),
  };
  heap.view(Uint32Array, places.random, 2).set([0, 0].map(() => Math.random() * 2 ** 32));

  // The threads get ready while the weights arrive.
  const starting = compile(relaxed ? "relaxed" : "simd", threads > 1).then(async (module) => {
    const [own, ...others] = Array.from({ length: threads }, (_, worker) => ({
      module,
      memory: heap.memory,
      tableSize: LAYOUT.tableSize,
      stackTop: stacks + (worker + 1) * LAYOUT.stackBytes,
      pool: places.pool,
      worker,
    }));
    const { exports } = await WebAssembly.instantiate(module, importsOf(own));
    return { run: exports.run, workers: (await Promise.all(others.map(startWorker))).flat() };
  });
  try {
    const reading = readWeights(weights, heap.view(Uint8Array, places.weights, LAYOUT.weightBytes));
    const [started] = await Promise.all([starting, reading]);
    return new Model({ heap, places, ...started }, relaxed);
  } catch (error) {
    await starting.then(({ workers }) => endWorkers(workers), () => {});
    throw error;
  }
}

// Files

async function compile(build, isShared) {
  const code = new Uint8Array(await (await open(FILES[build])).arrayBuffer());
  requireStamp(code.subarray(-LAYOUT.stamp.length), FILES[build]);
  if (isShared) code.set(SHARED_LIMITS, LAYOUT.limitsOffsets[build]);
  return WebAssembly.compile(code);
}

const isFile = (source) => String(source).startsWith("file:") && builtin("fs");

async function open(source) {
  if (isFile(source)) return new Blob([await builtin("fs").promises.readFile(new URL(source))]);
  const response = source instanceof Response ? source : await fetch(source);
  if (!response.ok) throw new Error(`cannot load ${response.url}: the server answered ${response.status}`);
  return response;
}

// Straight into their place, so that they are never held twice.
async function readWeights(source, place) {
  let size = 0;
  if (isFile(source)) {
    const file = await builtin("fs").promises.open(new URL(source));
    try {
      for (let count = 1; count; size += count) {
        count = (await file.read(place, size, Math.min(place.length - size, 2 ** 30), size)).bytesRead;
      }
    } finally {
      await file.close();
    }
  } else {
    const reader = (await open(source)).body.getReader();
    for (let chunk; (chunk = (await reader.read()).value); size += chunk.length) {
      if (size + chunk.length <= place.length) place.set(chunk, size);
    }
  }
  const name = source.url ?? source;
  if (size !== place.length) throw new Error(`${name} has ${size} bytes, but this model's weights have ${place.length}`);
  requireStamp(place, name);
}

function requireStamp(bytes, name) {
  if (LAYOUT.stamp.some((byte, position) => byte !== bytes[position])) {
    throw new Error(`${name} does not belong to this module: it is missing, or stale, or from another compilation`);
  }
}

// Threads

// Each thread has an instance of its own, with its own stack in the one memory.
function importsOf({ memory, tableSize, stackTop }) {
  const env = {
    __linear_memory: memory,
    __stack_pointer: new WebAssembly.Global({ value: "i32", mutable: true }, stackTop),
    __indirect_function_table: new WebAssembly.Table({ element: "anyfunc", initial: tableSize }),
  };
  return { env };
}

// As text, so that there is no further file for a bundler to lose, and nothing for it to rewrite.
const SERVE = `async ({ module, memory, tableSize, stackTop, pool, worker }) => {
  const env = {
    __linear_memory: memory,
    __stack_pointer: new WebAssembly.Global({ value: "i32", mutable: true }, stackTop),
    __indirect_function_table: new WebAssembly.Table({ element: "anyfunc", initial: tableSize }),
  };
  (await WebAssembly.instantiate(module, { env })).exports.serve(pool, worker);
}`;
let workerUrl;

// No run waits for a worker, so one that cannot start, as under a strict content security policy, only costs speed.
async function startWorker(message) {
  try {
    return [await (builtin("worker_threads") ? startInNode : startInBrowser)(message)];
  } catch {
    return [];
  }
}

function startInNode(message) {
  const script = `process.getBuiltinModule("worker_threads").parentPort.once("message", ${SERVE})`;
  const worker = new (builtin("worker_threads").Worker)(script, { eval: true, execArgv: [] });
  worker.on("error", () => {}).unref();
  worker.postMessage(message);
  return worker;
}

// A browser starts a worker only while its parent is idle, which a loop of runs never is. So this waits for its answer.
async function startInBrowser(message) {
  const script = `onmessage = ({ data }) => { postMessage("started"); (${SERVE})(data); }`;
  const worker = new Worker((workerUrl ??= URL.createObjectURL(new Blob([script], { type: "text/javascript" }))));
  worker.postMessage(message);
  await new Promise((resolve, reject) => {
    worker.onmessage = resolve;
    worker.onerror = reject;
    setTimeout(resolve, MOST_MS_FOR_A_WORKER);
  });
  return worker;
}

const endWorkers = (workers) => workers.forEach((worker) => worker.terminate());
const abandoned = new FinalizationRegistry(endWorkers);

// Memory

// Hands out addresses upwards. What a run takes lies on top, and is dropped after it.
class Heap {
  top = LAYOUT.dataBytes;
  #free = new Map();

  constructor(shared) {
    const initial = this.top / PAGE_BYTES;
    this.memory = new WebAssembly.Memory(shared ? { initial, maximum: MOST_PAGES, shared } : { initial });
  }

  take(bytes) {
    const address = this.top;
    const end = address + Math.ceil(bytes / ALIGNMENT) * ALIGNMENT;
    const missing = Math.ceil((end + LAYOUT.clearBytes - this.memory.buffer.byteLength) / PAGE_BYTES);
    try {
      if (missing > 0) this.memory.grow(missing);
    } catch (cause) {
      throw new Error(`the model needs at least ${end} bytes of memory, which WebAssembly does not grant here`, { cause });
    }
    this.top = end;
    return address;
  }

  // Between runs, a block that lasts until it is given back. Sizes are powers of two, so that blocks fit again.
  hold(bytes) {
    const size = 2 ** Math.ceil(Math.log2(Math.max(bytes, ALIGNMENT)));
    return { size, address: this.#free.get(size)?.pop() ?? this.take(size) };
  }

  giveBack({ size, address }) {
    this.#free.set(size, [...(this.#free.get(size) ?? []), address]);
  }

  // It lasts only until the memory grows.
  view(Type, address, length) {
    return new Type(this.memory.buffer, address, length);
  }

  copy(array) {
    const address = this.take(array.byteLength);
    this.view(Uint8Array, address, array.byteLength).set(new Uint8Array(array.buffer, array.byteOffset, array.byteLength));
    return address;
  }

  words(address, count) {
    return Array.from(this.view(BigInt64Array, address, count), Number);
  }
}

const wordsOf = (numbers) => BigInt64Array.from(numbers, BigInt);
const product = (dims) => dims.reduce((a, b) => a * b, 1);

// Tensors

const describe = ({ name, type, dims }) => `'${name}' (${type}[${dims.join(", ")}])`;

function requireNames(feeds, ports) {
  const listed = () => ports.map(describe).join(", ") || "no input";
  if (typeof feeds !== "object" || feeds === null) throw new Error(`run takes an object with ${listed()}`);
  const unknown = Object.keys(feeds).find((name) => !ports.some((port) => port.name === name));
  if (unknown !== undefined) throw new Error(`there is no input '${unknown}'; the model takes ${listed()}`);
  const missing = ports.find((port) => !Object.hasOwn(feeds, port.name));
  if (missing) throw new Error(`input ${describe(missing)} is missing`);
}

// The model's own code goes on to compare the dims with those that it declares.
function checked(port, tensor) {
  const refuse = (reason) => {
    throw new Error(`input ${describe(port)} ${reason}`);
  };
  let { data, dims = port.dims } = tensor ?? {};
  if (Array.isArray(data)) data = converted(port, data, refuse);
  const kind = ArrayBuffer.isView(data) && data[Symbol.toStringTag];
  const alias = { float16: "Float16Array", uint8: "Uint8ClampedArray" }[port.type];
  if (!kind) refuse(`must be { data, dims }, with a ${port.array} for its data`);
  if (kind !== port.array && kind !== alias) refuse(`must have a ${port.array} for its data, not a ${kind}`);
  if (!Array.isArray(dims) || !dims.every((extent) => Number.isInteger(extent) && extent >= 0 && extent < 2 ** 31)) {
    refuse("needs dims, as an array of sizes");
  }
  if (product(dims) !== data.length) refuse(`has ${data.length} elements, but dims of [${dims.join(", ")}]`);
  return { data, dims };
}

// A typed array would wrap or truncate what it cannot hold, without a word.
function converted(port, values, refuse) {
  if (!/^(float(32|64)|u?int(8|16|32|64)|bool)$/.test(port.type)) refuse(`must have its bits in a ${port.array}`);
  const data = new globalThis[port.array](values.length);
  const isFloat = port.type.startsWith("float");
  for (const [position, value] of values.entries()) {
    const isNumber = ["number", "bigint", "boolean"].includes(typeof value);
    if (isNumber && (isFloat || Number.isInteger(Number(value)))) {
      data[position] = port.array.startsWith("Big") ? BigInt(value) : Number(value);
      if (isFloat || data[position] == value) continue;
    }
    refuse(`cannot hold its element ${position}, ${isNumber ? value : `which is of type ${typeof value}`}`);
  }
  return data;
}

function record(heap, port, address, dims) {
  const words = Array(RECORD_WORDS).fill(0);
  words[KIND] = TENSOR;
  words[DTYPE] = port.code;
  words[RANK] = dims.length;
  words[DIMS] = heap.copy(wordsOf(dims));
  words[DATA] = address;
  return words;
}

function result(heap, port, address) {
  const words = heap.words(address, RECORD_WORDS);
  const dims = heap.words(words[DIMS], words[RANK]);
  return { data: heap.view(globalThis[port.array], words[DATA], product(dims)).slice(), dims };
}

function execute({ heap, places, run, workers }, feeds, state) {
  requireNames(feeds, INPUTS);
  const tensors = INPUTS.map((port) => checked(port, feeds[port.name]));
  const floor = heap.top;
  try {
    const records = tensors.flatMap(({ data, dims }, n) => record(heap, INPUTS[n], heap.copy(data), dims));
    const inputs = heap.copy(wordsOf(records));
    const outputs = heap.copy(new BigInt64Array(OUTPUTS.length * RECORD_WORDS));
    const { weights, pool, random, message } = places;
    if (run(inputs, outputs, weights, pool, workers.length + 1, random, message, heap.top, state?.address)) {
      const text = heap.view(Uint8Array, message, LAYOUT.messageBytes);
      throw new Error(new TextDecoder().decode(text.slice(0, text.indexOf(0))));
    }
    return Object.fromEntries(OUTPUTS.map((port, n) => [port.name, result(heap, port, outputs + n * RECORD_WORDS * 8)]));
  } finally {
    heap.top = floor;
    state?.adoptBuffers();
  }
}

// Streams

// A stream's memory. After its words come an address and a size for each buffer.
class State {
  #heap;
  #blocks;

  constructor(heap) {
    this.#heap = heap;
    this.#blocks = [heap.hold(8 * (BUFFERS + 2 * LAYOUT.stateBuffers))];
    this.address = this.#blocks[0].address;
    this.words.fill(0n);
  }

  get words() {
    return this.#heap.view(BigInt64Array, this.address, BUFFERS + 2 * LAYOUT.stateBuffers);
  }

  // Moves into blocks of its own whatever lies elsewhere: where a run has grown it, or in the stream that it copies.
  adoptBuffers() {
    const strays = [];
    for (let number = 1; number <= LAYOUT.stateBuffers; number++) {
      const word = BUFFERS + 2 * (number - 1);
      const [address, size] = this.#heap.words(this.address + 8 * word, 2);
      if (address === (this.#blocks[number]?.address ?? 0)) continue;
      strays.push({ number, word, bytes: this.#heap.view(Uint8Array, address, size).slice() });
    }
    try {
      for (const { number, word, bytes } of strays) {
        if (this.#blocks[number]) this.#heap.giveBack(this.#blocks[number]);
        delete this.#blocks[number];
        const { address, size } = (this.#blocks[number] = this.#heap.hold(bytes.length));
        this.#heap.view(Uint8Array, address, size).set(bytes);
        this.words.set(wordsOf([address, size]), word);
      }
    } catch (cause) {
      this.#blocks.splice(1).forEach((block) => this.#heap.giveBack(block));
      this.words.fill(0n);
      throw new Error("WebAssembly has no memory left for the stream's state, so the stream has been reset", { cause });
    }
  }

  free() {
    this.#blocks.splice(0).forEach((block) => this.#heap.giveBack(block));
  }
}

const abandonedStates = new FinalizationRegistry((state) => state.free());

class Stream {
  #engine;
  #state;

  constructor(engine) {
    this.#engine = engine;
    this.#state = new State(engine().heap);
    abandonedStates.register(this, this.#state);
  }

  #living() {
    if (!this.#state) throw new Error("the stream has been disposed of");
    return this.#state;
  }

  #present(word) {
    return word + Number(this.#living().words[RUNS] & 1n);
  }

  get length() {
    return Number(this.#living().words[this.#present(LENGTH)]);
  }

  async run(feeds) {
    return execute(this.#engine(), feeds, this.#living());
  }

  reset() {
    this.#living().words.fill(0n, 0, BUFFERS);
  }

  truncate(length) {
    const { words } = this.#living();
    if (words[RUNS] && !words[this.#present(CAN_TRUNCATE)]) {
      throw new Error("the stream has state that each run replaces, so it cannot be truncated; go back to a copy");
    }
    if (!Number.isInteger(length) || length < 0 || length > this.length) {
      throw new Error(`cannot truncate the stream to ${length} positions; it has ${this.length}`);
    }
    words[this.#present(LENGTH)] = BigInt(length);
  }

  copy() {
    const copy = new Stream(this.#engine);
    copy.#state.words.set(this.#living().words);
    copy.#state.adoptBuffers();
    return copy;
  }

  dispose() {
    this.#state?.free();
    this.#state = null;
  }
}

const declared = (ports) => Object.freeze(ports.map(({ name, type, dims }) => ({ name, type, dims: [...dims] })));

class Model {
  inputs = declared(INPUTS);
  outputs = declared(OUTPUTS);
  #engine;

  constructor(engine, relaxed) {
    this.#engine = engine;
    this.threads = engine.workers.length + 1;
    this.relaxed = relaxed;
    abandoned.register(this, engine.workers);
  }

  async run(feeds) {
    if (LAYOUT.stateBuffers) throw new Error("the model keeps state, so it runs only as a stream; use model.stream()");
    return execute(this.#living(), feeds);
  }

  stream() {
    if (!LAYOUT.stateBuffers) throw new Error("the model keeps no state; compile it with --state, or use model.run()");
    return new Stream(() => this.#living());
  }

  #living() {
    if (!this.#engine) throw new Error("the model has been disposed of");
    return this.#engine;
  }

  dispose() {
    endWorkers(this.#engine?.workers.splice(0) ?? []);
    this.#engine = null;
  }
}
