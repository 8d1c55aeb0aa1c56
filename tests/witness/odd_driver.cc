// Both a driver of any version and a CUPTI that refuses everything, for witness_test.cc.

extern "C" {

int driver_version = 0;  // With 0 it answers as the toolkit's stub does.

int cuDriverGetVersion(int* version) {
  *version = driver_version;
  return driver_version == 0 ? 34 : 0;
}

int cuptiSubscribe() { return 999; }
int cuptiEnableCallback() { return 999; }
int cuptiUnsubscribe() { return 999; }
}
