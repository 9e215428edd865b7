"""A scripted worker that speaks SMG's vLLM protocol over grpc.aio, as its vLLM servicer does."""

import grpc
import scripts
import uvloop
from smg_grpc_proto import vllm_engine_pb2 as pb
from smg_grpc_proto import vllm_engine_pb2_grpc as rpc


class Engine(rpc.VllmEngineServicer):
    async def Generate(self, request, context):
        prompt, said = request.tokenized.input_ids, []
        async for token_id, _ in scripts.generate(prompt):
            said.append(token_id)
            if request.stream:
                yield pb.GenerateResponse(
                    chunk=pb.GenerateStreamChunk(
                        token_ids=[token_id], prompt_tokens=len(prompt), completion_tokens=len(said)
                    )
                )
        yield pb.GenerateResponse(
            complete=pb.GenerateComplete(
                output_ids=said, finish_reason="stop", prompt_tokens=len(prompt), completion_tokens=len(said)
            )
        )

    async def HealthCheck(self, request, context):
        return pb.HealthCheckResponse(healthy=True)

    async def Abort(self, request, context):
        return pb.AbortResponse()

    async def GetLoads(self, request, context):
        return pb.GetLoadsResponse()

    async def GetServerInfo(self, request, context):
        return pb.GetServerInfoResponse(server_type="vllm-grpc", max_num_seqs=4096)

    async def GetModelInfo(self, request, context):
        return pb.GetModelInfoResponse(
            model_path=scripts.MODEL,
            tokenizer_path=scripts.MODEL,
            served_model_name="m",
            is_generation=True,
            max_context_length=131072,
            vocab_size=49156,
            eos_token_ids=[scripts.EOS],
        )


async def main():
    server = grpc.aio.server(
        options=[
            ("grpc.server.max_pending_requests", 8192),
            ("grpc.server.max_pending_requests_hard_limit", 8192),
            ("grpc.server_max_unrequested_time_in_server", 300),
        ]
    )
    rpc.add_VllmEngineServicer_to_server(Engine(), server)
    server.add_insecure_port("127.0.0.1:21101")
    await server.start()
    await server.wait_for_termination()


uvloop.run(main())
