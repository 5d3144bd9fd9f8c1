// Runs modules for the tests. Each line of input is a request, with tensors in base64, and gets a line in reply.
import { createInterface } from "node:readline";
import { pathToFileURL } from "node:url";

const decoded = ({ array, bytes, dims }) => ({
  data: new globalThis[array](new Uint8Array(Buffer.from(bytes, "base64")).buffer),
  dims,
});
const encoded = ({ data, dims }) => ({ bytes: Buffer.from(data.buffer).toString("base64"), dims });
const mapped = (tensors, change) => Object.fromEntries(Object.entries(tensors).map(([name, x]) => [name, change(x)]));

for await (const line of createInterface({ input: process.stdin })) {
  const { path, options, runs } = JSON.parse(line);
  let reply;
  try {
    const model = await (await import(pathToFileURL(path))).load(options);
    const results = [];
    for (const feeds of runs) results.push(mapped(await model.run(mapped(feeds, decoded)), encoded));
    reply = { results, types: Object.fromEntries(model.outputs.map(({ name, type }) => [name, type])) };
    model.dispose();
  } catch (error) {
    reply = { error: error.stack };
  }
  console.log(JSON.stringify(reply));
}
