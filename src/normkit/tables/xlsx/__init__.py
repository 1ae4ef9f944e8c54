"""Excel workbooks. The modules here import openpyxl, so call ``require_library("xlsx")`` first."""
