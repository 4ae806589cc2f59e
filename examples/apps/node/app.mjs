// Answers a bike shop's customers, and streams the answer as it comes.
import { readFileSync } from "node:fs";
import OpenAI from "openai";

const SEARCH_PROMPT = `You turn a customer's question into a search of our price list.
Reply with two or three search words and nothing else.
`;
const ANSWER_PROMPT = "You answer the customers of a bike shop, using only the price list.";
const [client, model, question] = [new OpenAI(), "gpt-6.1-terra", readFileSync(0, "utf8")];

const query = await client.responses.create({ model, instructions: SEARCH_PROMPT, input: question });
const words = query.output_text.toLowerCase().match(/\w{4,}/g) ?? [];
const lines = readFileSync("prices.txt", "utf8").split("\n");
const found = lines.find((line) => words.some((word) => line.toLowerCase().includes(word)));
const messages = [
  { role: "system", content: ANSWER_PROMPT },
  { role: "user", content: `Price list: ${found ?? "Nothing was found."}\nQuestion: ${question}` },
];
for await (const chunk of await client.chat.completions.create({ model, messages, stream: true })) {
  process.stdout.write(chunk.choices[0]?.delta.content ?? "");
}
