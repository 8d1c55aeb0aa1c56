workspace(name = "cohort")

load("//third_party:deps.bzl", "cohort_deps", "offline_stand_ins")

offline_stand_ins()

cohort_deps()
