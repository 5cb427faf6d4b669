// host LIBRARY MODEL: runs a model from x to y wholly on the provider, and prints y.
#include <onnxruntime_c_api.h>
#include <stdio.h>

static const OrtApi* ort;

static void Check(OrtStatus* status) {
  if (status == NULL) return;
  fprintf(stderr, "%s\n", ort->GetErrorMessage(status));
  exit(1);
}

int main(int argc, char** argv) {
  if (argc != 3) return 2;
  ort = OrtGetApiBase()->GetApi(ORT_API_VERSION);
  OrtEnv* env;
  OrtSessionOptions* options;
  Check(ort->CreateEnv(ORT_LOGGING_LEVEL_WARNING, "host", &env));
  Check(ort->CreateSessionOptions(&options));
  Check(ort->AddSessionConfigEntry(options, "session.disable_cpu_ep_fallback", "1"));

  const OrtEpDevice* const* devices;
  size_t count;
  const char *name = "device", *value = "sim";
  Check(ort->RegisterExecutionProviderLibrary(env, "onnxopt", argv[1]));
  Check(ort->GetEpDevices(env, &devices, &count));
  for (size_t i = 0; i < count; ++i) {
    if (strcmp(ort->EpDevice_EpName(devices[i]), "OnnxOptExecutionProvider") != 0) continue;
    Check(ort->SessionOptionsAppendExecutionProvider_V2(options, env, &devices[i], 1, &name, &value,
                                                        1));
    break;
  }

  OrtSession* session;
  OrtMemoryInfo* host;
  OrtValue *x, *y = NULL;
  float elements[] = {1, 2, 3}, *results;
  const int64_t size = 3;
  const char *input = "x", *output = "y";
  Check(ort->CreateSession(env, argv[2], options, &session));
  Check(ort->CreateCpuMemoryInfo(OrtDeviceAllocator, OrtMemTypeDefault, &host));
  Check(ort->CreateTensorWithDataAsOrtValue(host, elements, sizeof elements, &size, 1,
                                            ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT, &x));
  Check(ort->Run(session, NULL, &input, (const OrtValue* const*)&x, 1, &output, 1, &y));
  Check(ort->GetTensorMutableData(y, (void**)&results));
  printf("%g %g %g\n", results[0], results[1], results[2]);

  ort->ReleaseValue(y);
  ort->ReleaseValue(x);
  ort->ReleaseMemoryInfo(host);
  ort->ReleaseSession(session);
  ort->ReleaseSessionOptions(options);
  ort->ReleaseEnv(env);
  return 0;
}
