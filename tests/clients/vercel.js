// One tool turn through the Vercel AI SDK: node vercel.js URL PROVIDER generate|stream
import { readFile } from "node:fs/promises";
import { createAnthropic } from "@ai-sdk/anthropic";
import { createOpenAI } from "@ai-sdk/openai";
import { createOpenAICompatible } from "@ai-sdk/openai-compatible";
import { generateText, stepCountIs, streamText, tool } from "ai";
import { z } from "zod";

const [url, provider, mode] = process.argv.slice(2);
const settings = { baseURL: `${url}/v1`, apiKey: "unused" };
const models = {
  messages: createAnthropic(settings)("m"),
  responses: createOpenAI(settings).responses("m"),
  chat: createOpenAI(settings).chat("m"),
  compatible: createOpenAICompatible({ name: "tailrace", ...settings })("m"),
};
const request = {
  model: models[provider],
  prompt: "What does the note say?",
  tools: {
    read: tool({ inputSchema: z.object({ path: z.string() }), execute: ({ path }) => readFile(path, "utf8") }),
  },
  stopWhen: stepCountIs(3),
  maxRetries: 0,
  onError: ({ error }) => {
    throw error;
  },
};
const result = mode === "stream" ? streamText(request) : await generateText(request);
console.log(await result.text);
