/** A dense, row-major tensor. `dims` may be left out where the model fixes them all. */
export interface Input<Data> {
  readonly data: Data | readonly (number | bigint | boolean)[];
  readonly dims?: readonly number[];
}

/** Its data is the caller's to keep. */
export interface Output<Data, Dims> {
  data: Data;
  dims: Dims;
}

/** An input or an output, as the model declares it. An open dim has a name in place of a size. */
export interface Port {
  readonly name: string;
  readonly type: string;
  readonly dims: readonly (number | string)[];
}

export interface Model {
  readonly inputs: readonly Port[];
  readonly outputs: readonly Port[];
  /** How many a run may use. It is 1 on a page that is not cross-origin isolated. */
  readonly threads: number;
  /** Whether it runs the build with relaxed SIMD. */
  readonly relaxed: boolean;
  /** Computes on the calling thread and the model's workers. After an error, the model works as before. */
  run(inputs: Inputs): Promise<Outputs>;
  /** A new conversation or signal, for a model that was compiled with --state. */
  stream(): Stream;
  /** Ends the workers and drops the memory now, and not once the model has been collected. */
  dispose(): void;
}

export interface Stream {
  /** How many positions its caches hold. */
  readonly length: number;
  /** Without the state, in or out. A run that fails leaves the stream as it was. */
  run(inputs: Inputs): Promise<Outputs>;
  reset(): void;
  /** Keeps the first positions. It throws if the model has state that each run replaces. */
  truncate(length: number): void;
  copy(): Stream;
  /** Gives its memory to other streams now, and not once it has been collected. */
  dispose(): void;
}

export interface Options {
  /** By default one for each CPU, up to 8. */
  threads?: number;
  /** `false` gives the same bits on every device, by doing without relaxed SIMD. */
  relaxed?: boolean;
  /** Where the weights come from, if not from beside the module: another URL, or a response from a cache. */
  weights?: string | URL | Response;
}

export function load(options?: Options): Promise<Model>;
