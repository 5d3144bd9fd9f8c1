// One engine's turn for web.py, in a new Node process or a new page. `folder` is a URL that ends with a slash.
const ARRAYS = { float32: Float32Array, int64: BigInt64Array, int32: Int32Array, uint8: Uint8Array, bool: Uint8Array };
const fs = globalThis.process?.getBuiltinModule("fs");

async function read(url) {
  return new Uint8Array(fs ? fs.readFileSync(url) : await (await fetch(url)).arrayBuffer());
}

const ENGINES = {
  async tensorkiln({ folder, threads }) {
    const model = await (await import(new URL("model.mjs", folder))).load({ threads });
    return (feeds) => model.run(feeds);
  },
  async onnxruntime({ folder, threads, peer }) {
    const ort = await import(peer);
    ort.env.wasm.numThreads = threads;
    const session = await ort.InferenceSession.create(await read(new URL("model.onnx", folder)));
    const tensor = ({ type, data, dims }) => new ort.Tensor(type, data, dims);
    return (feeds) => session.run(Object.fromEntries(Object.entries(feeds).map(([name, x]) => [name, tensor(x)])));
  },
};

async function tensors(folder, listed) {
  const entries = listed.map(async ({ name, file, type, dims }) => {
    const data = new ARRAYS[type]((await read(new URL(file, folder))).buffer);
    return [name, { type, data, dims }];
  });
  return Object.fromEntries(await Promise.all(entries));
}

function relativeError(actual, expected) {
  if (String(actual.dims) !== String(expected.dims)) return Number.MAX_VALUE;
  let difference = 0;
  let size = 0;
  expected.data.forEach((value, n) => {
    difference += (Number(actual.data[n]) - Number(value)) ** 2;
    size += Number(value) ** 2;
  });
  return Number.isNaN(difference) ? Number.MAX_VALUE : Math.sqrt(difference / (size || 1));
}

export async function turn(job) {
  const feeds = await tensors(job.folder, job.inputs);
  const expected = await tensors(job.folder, job.outputs);
  const start = performance.now();
  const run = await ENGINES[job.engine](job);
  const outputs = await run(feeds);
  const first = performance.now() - start;

  // The first half lets the engine's optimising compiler finish.
  const times = [];
  for (const end = performance.now() + job.seconds * 1000; times.length < 3 || performance.now() < end; ) {
    const before = performance.now();
    await run(feeds);
    times.push(performance.now() - before);
  }
  const later = times.slice(times.length >> 1).sort((a, b) => a - b);
  const error = Math.max(...Object.entries(expected).map(([name, x]) => relativeError(outputs[name], x)));
  return { first, median: later[(later.length - 1) >> 1], error };
}

if (fs) {
  console.log(JSON.stringify(await turn(JSON.parse(process.argv[2]))));
  process.exit();
}
